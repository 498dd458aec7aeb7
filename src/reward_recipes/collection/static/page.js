"use strict";

const $ = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const main = document.querySelector("main");
const NEITHER = -100;
const POLL_MILLISECONDS = 3000;
const LONGEST_JUSTIFICATION = 5000;
const state = {
  name: sessionStorage.getItem("name"),
  view: null, // the server's latest answer
  unconfirmed: null, // the pair of an action that got no answer, and that the server may yet store
  strength: null,
  busy: false,
  raw: false,
  writing: false, // from entering the justification until Esc or the next pair, wherever the focus goes meanwhile
};

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function complain(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}

function post(action, fields) {
  const token = sessionStorage.getItem("token");
  return fetch(`api/${action}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...(token ? { Authorization: `Bearer ${token}` } : {}) },
    body: JSON.stringify({ name: state.name, ...fields }),
    signal: AbortSignal.timeout(30000),
  });
}

// A pair that has a draft comes back, even if it has been saved, or others have filled it since.
function resume() {
  return act("next", { drafted: localStorage.getItem(draftedKey()) ?? "", former_name: sessionStorage.getItem("name") });
}

function draftedKey() {
  return `drafted ${state.name.toLowerCase()}`;
}

// Ask what became of an unconfirmed action. While there is nothing to do, new pairs may come.
async function poll() {
  const before = state.view;
  if (!before || (before.pair && !state.unconfirmed) || state.busy || document.hidden) return;
  try {
    const reply = await post("next", { drafted: state.unconfirmed ?? "" });
    const view = await reply.json();
    const isNews = state.unconfirmed || JSON.stringify(view) !== JSON.stringify(before);
    if (!reply.ok || !isNews || state.view !== before || state.busy) return;
    const wasLost = state.unconfirmed && !view.pair.vote;
    show(view);
    if (wasLost) complain("The server is back, and has no vote for this pair.");
  } catch {
    // The server may be restarting, and the next poll will find it.
  }
}

// The server refuses the action if it has stored something for these pairs that this tab has not shown.
function actOn(pair, action, fields = {}) {
  const shown = [pair, state.view.pair ?? pair];
  return act(action, { pair: pair.id, seen: Object.fromEntries(shown.map(({ id, revision }) => [id, revision])), ...fields });
}

// The page moves on only once the server has stored the action. Otherwise it keeps the draft, and shows what is stored.
async function act(action, fields = {}) {
  if (state.busy) return;
  setBusy(true);
  const pair = state.view?.pair;
  const before = pair && JSON.stringify(draft());
  try {
    const reply = await post(action, fields);
    const body = await reply.json();
    const wasEdited = reply.ok && action === "vote" && JSON.stringify(draft()) !== before;
    if (reply.status === 409 || wasEdited) {
      const current = await post("next", { drafted: pair?.id ?? fields.pair });
      if (!current.ok) throw new Error(current.statusText);
      show(await current.json());
      complain(wasEdited ? "You changed this vote while it was being saved." : `That was not saved. ${body.detail}`);
    } else if (reply.ok) {
      if (action === "vote" || action === "skip") leavePair(pair, action);
      for (const storage of [sessionStorage, localStorage]) storage.setItem("name", state.name);
      show(body);
    } else if (reply.status === 401) {
      $("token-field").hidden = false;
      welcome(sessionStorage.getItem("token") ? "That token is not the right one." : "This server needs its token.");
    } else if (state.view) {
      if (reply.status >= 500) state.unconfirmed = fields.pair;
      complain(`That was not ${state.unconfirmed ? "confirmed" : "saved"}. ${body.detail}`);
    } else {
      welcome(body.detail);
    }
  } catch {
    state.unconfirmed = fields.pair ?? null;
    if (state.view) complain("The server does not answer. Your draft is kept, and this page will show what was stored once it is back.");
    else welcome("The server does not answer. Try again once it is back.");
  } finally {
    setBusy(false);
  }
}

// The draft of a skipped pair is kept, in case the person comes back to it.
function leavePair(pair, action) {
  if (action === "vote" || pair.state === "voted") localStorage.removeItem(`draft ${pair.draft}`);
  if (localStorage.getItem(draftedKey()) === pair.id) localStorage.removeItem(draftedKey());
}

function setBusy(busy) {
  state.busy = busy;
  $("saving").hidden = !(busy && state.view);
  enableActions();
}

function enableActions() {
  const isUnsure = state.busy || Boolean(state.unconfirmed);
  $("save").disabled = state.busy || state.strength === null || excessCharacters() > 0;
  $("undo").disabled = isUnsure || !state.view?.last;
  for (const button of all("#skip, #skipped")) button.disabled = isUnsure;
  $("leave").disabled = state.busy;
}

function excessCharacters() {
  return [...$("why").value].length - LONGEST_JUSTIFICATION;
}

function checkLength() {
  const excess = excessCharacters();
  $("too-long").textContent = `The justification may have 5,000 characters. Take out ${excess.toLocaleString("en")} to save it.`;
  $("too-long").hidden = excess <= 0;
  enableActions();
}

function welcome(message = "") {
  state.view = null;
  complain(message);
  for (const part of all("#standing, #tools, #task, #done, #stored, footer")) part.hidden = true;
  $("welcome").hidden = false;
  $("name").value = state.name ?? localStorage.getItem("name") ?? "";
  $("name").focus();
}

function show(view) {
  const { pair, progress } = view;
  const isSamePair = pair?.draft === state.view?.pair?.draft;
  const wasWriting = sessionStorage.getItem("writing") === pair?.draft; // also before a reload
  Object.assign(state, { view, unconfirmed: null });
  complain("");
  $("welcome").hidden = true;
  for (const part of all("#standing, #tools, footer")) part.hidden = false;
  document.body.classList.toggle("finished", !pair);
  $("task").hidden = !pair;
  $("done").hidden = Boolean(pair);
  $("leave").textContent = state.name;
  Object.assign($("bar"), { max: progress.wanted || 1, value: progress.votes });
  $("counts").replaceChildren(`${progress.left.toLocaleString("en")} left for you`,
    element("span", { className: "wide" }, ` · ${progress.yours} by you · ${progress.votes} of ${progress.wanted} votes in all`));
  drawStored(view);
  stopWriting();
  if (!pair) return drawEnd(progress);

  // A draft that would replace a stored vote takes over the words and ratings that it lacks.
  const vote = JSON.parse(localStorage.getItem(`draft ${pair.draft}`)) ?? pair.vote;
  const stored = pair.state === "voted" ? pair.vote : null;
  all(".ratings").forEach((box, side) => drawRatings(box, side, { ...stored?.ratings[side], ...vote?.ratings[side] }));
  if (all(".ratings [aria-pressed=true]").length) showRatings(true);
  $("why").value = vote?.justification || stored?.justification || "";
  $("task").dataset.pair = pair.id;
  choose(vote?.strength ?? null);
  checkLength();
  if (wasWriting) startWriting();
  if (isSamePair) return;
  drawTexts();
  flip(false);
  main.scrollTo(0, 0);
}

// Say what the server holds: for the pair on show if it has a vote, and otherwise for the last one.
function drawStored({ pair, last }) {
  let text = "";
  if (pair?.state === "voted") {
    const words = pair.vote.justification && `, because “${pair.vote.justification}”`;
    text = `Stored for this pair: ${inWords(pair.vote)}${words}. Save replaces that with the choice below, and Keep leaves it.`;
  } else if (pair?.vote) text = "Your vote on this pair is undone. It counts again once you save it.";
  else if (last) text = last.state === "voted" ? `Last pair, stored: ${inWords(last.vote)}.` : "Last pair: skipped.";
  Object.assign($("stored"), { textContent: text, hidden: !text, className: pair?.vote ? "warning" : "" });
  $("skip").firstChild.textContent = pair?.state === "voted" ? "Keep" : "Skip";
}

function inWords({ strength }) {
  if (strength === NEITHER) return "neither is valid";
  return `Response ${strength < 0 ? 1 : 2} is ${["slightly better", "better", "much better"][Math.abs(strength) - 1]}`;
}

function flip(isFlipped) {
  $("flip").ariaPressed = String(isFlipped);
  $("task").classList.toggle("flipped", isFlipped);
}

function draft() {
  return {
    strength: state.strength,
    justification: $("why").value.toWellFormed?.() ?? $("why").value,
    ratings: all(".ratings").map((box) =>
      Object.fromEntries(all("[aria-pressed=true]", box).map((button) => [button.name, Number(button.value)]))),
  };
}

function keepDraft() {
  localStorage.setItem(`draft ${state.view.pair.draft}`, JSON.stringify(draft()));
  localStorage.setItem(draftedKey(), state.view.pair.id);
}

function drawEnd({ votes, wanted, open_to_you: open, skipped }) {
  $("done-title").textContent = votes === wanted ? "All done. Thank you!" : "Nothing for you just now";
  let reason = "You have voted on every pair that you can. The rest of the votes are for other people.";
  if (votes === wanted) reason = "Every pair has its votes.";
  else if (open) reason = "You have skipped the pairs that are left, or others have them open.";
  $("done-text").textContent = `${reason} New pairs will appear here by themselves.`;
  $("skipped").hidden = !(skipped && open);
  enableActions();
}

function drawTexts() {
  // The server has escaped all of the text's own markup.
  const { prompt, responses } = state.view.pair;
  const form = state.raw ? "plain" : "html";
  $("conversation").innerHTML = prompt[form];
  all(".response").forEach((box, side) => (box.innerHTML = responses[side][form]));
}

function drawRatings(box, side, ratings) {
  const rows = Object.entries(state.view.scales).map(([attribute, [lowest, highest]]) => {
    const buttons = [0, 1, 2, 3, 4].map((value) => element("button", {
      name: attribute,
      value,
      tabIndex: -1,
      ariaLabel: `${attribute} ${value}`,
      ariaPressed: String(ratings[attribute] === value),
      onclick: () => rate(row, buttons[value].ariaPressed === "true" ? null : value),
    }, String(value)));
    const row = element("div", { role: "group", tabIndex: 0, ariaLabel: `Response ${side + 1}, ${attribute}` },
      element("span", {}, attribute), ...buttons, element("small", {}, `0 ${lowest} · 4 ${highest}`));
    return row;
  });
  box.replaceChildren(element("b", {}, `Ratings of Response ${side + 1}`), ...rows);
}

function rate(row, value) {
  for (const button of all("button", row)) button.ariaPressed = String(Number(button.value) === value);
  keepDraft();
}

function choose(strength) {
  state.strength = strength;
  for (const button of all("[data-strength]")) {
    const isChosen = Number(button.dataset.strength) === strength;
    button.ariaPressed = String(isChosen);
    if (isChosen && focusedChoice()) button.focus(); // or Enter would save the one that had the focus
  }
  const side = strength === null || strength === NEITHER ? null : Number(strength > 0);
  all("#responses article").forEach((article, index) => article.classList.toggle("preferred", index === side));
  enableActions();
}

function focusedChoice() {
  return document.activeElement.closest("[data-strength]");
}

function saveByKey() {
  focusedChoice()?.click();
  if (state.view.pair) $("save").click();
}

function showRatings(open) {
  $("rate").ariaPressed = String(open);
  for (const box of all(".ratings")) box.hidden = !open;
}

function startWriting() {
  document.body.classList.add("writing");
  state.writing = true;
  sessionStorage.setItem("writing", state.view.pair.draft);
  $("why").focus();
  showHint();
}

function stopWriting() {
  document.body.classList.remove("writing");
  state.writing = false;
  sessionStorage.removeItem("writing");
  main.focus(); // so that the arrow keys scroll it
  showHint();
}

function showHint() {
  let hint = "J writes a justification.";
  if (state.writing) hint = "Writing: Esc brings the shortcuts back, and Ctrl + Enter saves.";
  else if (document.activeElement.closest(".ratings")) hint = "Rating: 0 to 4 rate and move on, ↑ ↓ move, Backspace clears, Esc leaves.";
  $("hint").textContent = hint;
}

$("welcome").onsubmit = (event) => {
  event.preventDefault();
  state.name = $("name").value.trim();
  if ($("token").value) sessionStorage.setItem("token", $("token").value.trim());
  resume();
};
$("save").onclick = () => {
  keepDraft(); // another tab may have removed it
  actOn(state.view.pair, "vote", draft());
};
$("skip").onclick = () => actOn(state.view.pair, "skip");
$("undo").onclick = () => actOn(state.view.pair?.state === "voted" ? state.view.pair : state.view.last, "undo");
$("flip").onclick = () => flip($("flip").ariaPressed !== "true");
$("skipped").onclick = () => act("skipped");
$("leave").onclick = () => welcome();
$("guide").onclick = () => {
  $("help").showModal();
  $("help").scrollTo(0, 0);
};
$("close").onclick = () => $("help").close();
$("raw").onclick = () => {
  state.raw = !state.raw;
  $("raw").ariaPressed = String(state.raw);
  if (state.view.pair) drawTexts();
};
$("rate").onclick = () => {
  const open = $("rate").ariaPressed !== "true";
  showRatings(open);
  if (open) all(".ratings")[0].scrollIntoView({ block: "nearest" });
};
$("write").onclick = () => (state.writing ? stopWriting() : startWriting());
$("why").onfocus = startWriting;
$("why").oninput = () => {
  keepDraft();
  checkLength();
};
document.addEventListener("focusin", showHint);
for (const button of all("[data-strength]")) {
  button.onclick = () => {
    choose(Number(button.dataset.strength));
    keepDraft();
  };
}

// A click on a button moves no focus, so that typing goes on and Enter saves. A double click is one click.
document.addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) {
    event.stopPropagation();
    event.preventDefault();
  }
}, true);

function start() {
  const linked = location.hash.match(/^#token=(.+)/);
  if (linked) {
    sessionStorage.setItem("token", linked[1].replace(/%(20|22|3C|3E|60)/g, decodeURIComponent)); // all that a browser escapes
    history.replaceState(null, "", location.pathname);
  }
  if (state.name) resume();
  else welcome();
}
addEventListener("hashchange", start);
setInterval(poll, POLL_MILLISECONDS);
start();
