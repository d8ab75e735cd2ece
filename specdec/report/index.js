// Sorts the prompts, and says where each token came from. The page can be read without this.
"use strict";

const FIRST_SHOWN = 12;
const byId = (id) => document.getElementById(id);
const controls = byId("controls"), list = byId("list"), more = byId("more"), tip = byId("tip");

// The markup is the page's own, in which all text has been escaped.
function buildAnswers(prompt) {
  const waiting = prompt.querySelector("noscript");
  if (waiting) waiting.outerHTML = waiting.textContent;
}

function setUpPrompts() {
  const { method, order, find } = controls.elements;
  const rows = [...list.children].map((element) => ({
    element,
    number: Number(element.dataset.number),
    speedups: JSON.parse(element.dataset.speedups),
    text: [...element.querySelectorAll(".asked, .facts, blockquote")]
      .map((part) => part.textContent).join(" ").toLowerCase(),
  }));
  let showsAll = false;

  function arrange() {
    const speedup = (row) => row.speedups[method.selectedIndex];
    const timed = rows.filter((row) => speedup(row) !== null).sort((a, b) => speedup(b) - speedup(a));
    const ranks = new Map(timed.map((row, place) => [row, place + 1]));
    const untimed = rows.filter((row) => !ranks.has(row));
    const sorted = {
      fastest: [...timed, ...untimed],
      slowest: [...[...timed].reverse(), ...untimed],
      run: [...rows].sort((a, b) => a.number - b.number),
    }[order.value];
    let matches = 0;
    for (const row of sorted) {
      const [figure, rank] = row.element.querySelector(".figure").children;
      figure.textContent = ranks.has(row) ? `${speedup(row).toFixed(2)}×` : "-";
      rank.textContent = ranks.has(row) ? `#${ranks.get(row)}` : "";
      const isMatch = row.text.includes(find.value.toLowerCase());
      matches += isMatch;
      row.element.hidden = !isMatch || (matches > FIRST_SHOWN && !showsAll && !row.element.open);
      list.append(row.element);
    }
    more.hidden = showsAll || matches <= FIRST_SHOWN;
    more.textContent = `Show all ${matches}`;
  }

  function reveal(hash) {
    const row = rows.find(({ element }) => hash === `#${element.id}`);
    if (!row) return;
    buildAnswers(row.element);
    Object.assign(row.element, { open: true, hidden: false });
    row.element.scrollIntoView();
    row.element.querySelector("summary").focus({ preventScroll: true });
  }

  list.addEventListener("toggle", ({ target }) => buildAnswers(target), { capture: true });
  controls.hidden = false;
  controls.addEventListener("input", arrange);
  controls.addEventListener("submit", (event) => event.preventDefault());
  more.addEventListener("click", () => {
    showsAll = true;
    arrange();
  });
  // A click on the link of the current place changes no hash, so both are heard.
  addEventListener("hashchange", () => reveal(location.hash));
  addEventListener("click", (event) => reveal(event.target.closest("a")?.hash));
  arrange();
  reveal(location.hash);
}

// Quotes a token, with what has no ink spelt out. It is isolated, so it cannot reorder the sentence.
function quote(text) {
  const escape = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  const spelt = text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/\p{C}|^\p{M}/gu, escape);
  return `“\u2068${spelt}\u2069”`;
}

function describe(token) {
  let whole = token;
  while (!whole.textContent && whole.nextSibling) whole = whole.nextSibling;
  const name = token.textContent ? quote(token.textContent) : `the start of ${quote(whole.textContent)}`;
  const { proposed, note } = token.dataset;
  const lines = [];
  if (proposed !== undefined) {
    lines.push(`The target chose ${name}.`, `The draft had ${quote(proposed)}.`);
    if (proposed.includes("\ufffd")) lines.push("\ufffd is part of a character.");
  } else if (token.classList.contains("accepted")) {
    lines.push(`The draft had ${name}, and the target accepted it.`);
  } else {
    lines.push(`The target gave ${name}. No draft was verified here.`);
  }
  return [...lines, ...(note ? [note] : [])].join("\n");
}

// The tip stands below the token's line, or else above it, so it never covers that line.
function showTip(target) {
  const token = target?.closest?.(".text i");
  tip.hidden = !token;
  if (!token) return;
  tip.textContent = describe(token);
  const box = token.getBoundingClientRect(), gap = 8, screen = document.documentElement;
  const left = Math.max(gap, Math.min(box.left, screen.clientWidth - tip.offsetWidth - gap));
  const fitsBelow = box.bottom + gap + tip.offsetHeight <= screen.clientHeight;
  const top = fitsBelow ? box.bottom + gap : box.top - gap - tip.offsetHeight;
  Object.assign(tip.style, { left: `${left + scrollX}px`, top: `${top + scrollY}px` });
}

function focusToken(token) {
  if (!token.hasAttribute("tabindex")) token.tabIndex = -1;
  token.focus();
  showTip(token);
}

function setUpTokens() {
  addEventListener("pointermove", (event) => event.pointerType === "touch" || showTip(event.target));
  addEventListener("focusin", (event) => showTip(event.target));
  addEventListener("focusout", () => showTip(null));
  addEventListener("resize", () => showTip(null));
  document.documentElement.addEventListener("mouseleave", () => showTip(null));
  // Safari sends a tap's click only to an element that listens for one.
  list.addEventListener("click", ({ target }) => (target.matches(".text i") ? focusToken(target) : showTip(null)));
  list.addEventListener("keydown", (event) => {
    const token = event.target;
    if (!token.matches(".text i") || event.altKey || event.metaKey) return;
    const next = {
      ArrowLeft: token.previousSibling,
      ArrowRight: token.nextSibling,
      Home: token.parentNode.firstChild,
      End: token.parentNode.lastChild,
    }[event.key];
    if (next) {
      event.preventDefault();
      focusToken(next);
    } else if (event.key === "Escape") {
      token.closest("details").querySelector("summary").focus();
    }
  });
}

if (list) {
  setUpPrompts();
  setUpTokens();
}
