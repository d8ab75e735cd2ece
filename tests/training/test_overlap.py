from experiments.drafters.overlap import Sieve

RESERVED = ["Compose a travel blog post about a recent trip to Hawaii, with sights.", "Who is Ra?"]


def test_a_prompt_that_shares_eight_words_with_an_evaluation_set_is_dropped():
    sieve = Sieve(RESERVED)
    assert not sieve.keeps("Write A TRAVEL blog-post about a recent trip, please")
    assert sieve.keeps("Write one travel blog post about a recent trip, please")
    assert not sieve.keeps("who is ra")
    chat = ["Name a big river", "It is the Nile", "Who is Ra?"]
    assert not sieve.keeps([{"role": "user", "content": text} for text in chat])
    assert sieve.dropped == {"overlaps": 3}


def test_repeats_and_scraps_are_dropped():
    sieve = Sieve(RESERVED)
    kept = list(filter(sieve.keeps, ["Name a river.", "name a  RIVER", "Why?", "Name a lake."]))
    assert kept == ["Name a river.", "Name a lake."]
    assert sieve.dropped == {"repeats": 1, "too short": 1}
