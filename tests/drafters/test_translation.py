import json
import random

import mlx.core as mx
import pytest
from support.doubles import decode
from support.tiny import LETTERS, random_tokens, write_checkpoint, write_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import specdec
from drafters import MixDrafter, ModelDrafter, NgramDrafter
from drafters.model.translation import Speller
from specdec import FixedGate, SpecdecError, load_target
from specdec.speculation.forcing import TeacherForcing

pytestmark = pytest.mark.slow_on_stock

WORDS = ["the", "then", "cat", "catalogue", "é", "日本", "2026", "\n", "  ", "a"]


def random_text(seed, words=40):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def with_merges(folder, size, metaspace=False):
    """A model whose tokenizer has learnt merges from `random_text`, and has a token of its own."""
    write_checkpoint(folder, vocab_size=size)
    tokenizer = Tokenizer(models.BPE())
    bytes_first = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace() if metaspace else bytes_first
    tokenizer.decoder = decoders.Metaspace() if metaspace else decoders.ByteLevel()
    alphabet = [] if metaspace else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["</s>", f"<{size}>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator(map(random_text, range(20)), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return load_target(folder, weights="f32")


@pytest.fixture(scope="module")
def shuffled(llama, tmp_path_factory):
    """The target itself, with its tokens in another order."""
    folder, order = write_checkpoint(tmp_path_factory.mktemp("shuffled")), [0, *range(63, 0, -1)]
    tensors = dict(mx.load(str(llama / "model.safetensors")))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors[name][mx.array(order)]
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    write_tokenizer(folder, LETTERS[::-1])
    return folder


@pytest.mark.parametrize("gate", [FixedGate(4), FixedGate(4, nodes=12)], ids=["chain", "tree"])
def test_the_target_under_other_ids_is_always_right(target, shuffled, gate):
    result = decode(target, "Hello there", ModelDrafter(shuffled, "f32"), gate=gate, max_tokens=31)
    assert result.tokens == decode(target, "Hello there", max_tokens=31).tokens
    assert result.rounds[0].accepted >= 2 and len(result.rounds) <= 12


@pytest.mark.parametrize("metaspace", [False, True], ids=["bytes", "sentencepiece"])
def test_text_that_comes_in_pieces_gets_the_tokens_of_the_whole(tmp_path, metaspace):
    speller = Speller(with_merges(tmp_path, 64 if metaspace else 288, metaspace))
    for seed in range(10):
        text, tokens, generator, end = random_text(seed).strip(), [], random.Random(seed), 0
        while (start := end) < len(text):
            before, end = list(tokens), end + generator.randint(1, 6)
            kept = speller.extend(tokens, text[start:end])
            assert tokens[:kept] == before[:kept]
        assert tokens == speller.encode(text)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return [with_merges(tmp_path_factory.mktemp("merges"), size) for size in (288, 272)]


@pytest.mark.parametrize("temperature", [0, 1])
def test_it_is_lossless_alone_in_a_mix_and_in_a_batch(pair, temperature):
    (target, small), prompts = pair, [random_text(seed, 12) for seed in range(3)]
    options = {"temperature": temperature, "max_tokens": 30, "end_tokens": []}
    expected = [own.tokens for own in specdec.generate_batch(target, prompts, **options)]
    drafters = (
        ModelDrafter(small, prompt_tokens=6),
        MixDrafter([NgramDrafter(), ModelDrafter(small)]),
    )
    for drafter in drafters:
        options |= {"drafter": drafter, "gate": FixedGate(3, nodes=6)}
        assert [
            own.tokens for own in specdec.generate_batch(target, prompts, **options)
        ] == expected


def test_its_cache_follows_tokens_that_merge(pair, monkeypatch):
    (target, small), rewinds = pair, []
    drafter, tokens = (
        ModelDrafter(small),
        [t for c in random_text(1) for t in target.tokenizer.encode(c)],
    )
    drafter.attach(target)
    fork = specdec.Cache.fork
    monkeypatch.setattr(specdec.Cache, "fork", lambda *given: rewinds.append(1) or fork(*given))
    whole = TeacherForcing(drafter, target, tokens, 20, {})
    for known in range(21, 60):
        forced = TeacherForcing(drafter, target, tokens, known - 1, {})
        drafts = [drafter.propose(own.cursor.catch_up(), 3) for own in (whole, forced)]
        assert list(map(int, drafts[0].tokens)) == list(map(int, drafts[1].tokens))
        whole.advance(1)
    assert rewinds


def test_it_passes_the_drafters_check(target, shuffled):
    specdec.check_drafter(ModelDrafter(shuffled), target)


def test_training_needs_the_same_tokenizer(target, shuffled, tmp_path):
    with pytest.raises(SpecdecError, match="their token 1 differs"):
        specdec.train(ModelDrafter(shuffled), target, [random_tokens(4)] * 2, tmp_path)


def with_marks(folder, start, end, adds_start=True):
    """The tiny model, with these names for its tokens 63 and 0."""
    write_checkpoint(folder)
    names = [end, *LETTERS[:62], start]
    tokenizer = Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([end, start])
    if adds_start:
        marks = [(start, 63)]
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{start} $A", special_tokens=marks
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": start, "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_target(folder, weights="f32")


@pytest.mark.parametrize("drafter_adds", [True, False])
@pytest.mark.parametrize("prompt", [[63, 1, 2, 0, 3], [1, 2, 0, 3]], ids=["marked", "bare"])
def test_it_reads_its_own_start_and_end_tokens(tmp_path, prompt, drafter_adds):
    target = with_marks(tmp_path / "target", "<s>", "</s>")
    small = with_marks(tmp_path / "small", "<bos>", "<eos>", drafter_adds)
    (drafter := ModelDrafter(small)).attach(target)
    state = TeacherForcing(drafter, target, [*prompt, 4, 5], len(prompt), {}).cursor.catch_up()
    assert state.tokens == [63] * drafter_adds + [1, 2, 0, 3]


def test_a_twin_with_other_marks_is_always_right(tmp_path):
    target = with_marks(tmp_path / "target", "<s>", "</s>")
    drafter = ModelDrafter(with_marks(tmp_path / "twin", "<bos>", "<eos>"))
    rounds = decode(target, "Hello", drafter, gate=FixedGate(3), max_tokens=13).rounds
    assert [round.accepted for round in rounds] == [3, 3, 3]
