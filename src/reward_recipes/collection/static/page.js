"use strict";

const $ = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const state = { name: localStorage.getItem("name"), view: null, strength: null, busy: false, raw: false };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function complain(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}

// The page moves on only once the server has stored the action. After a failure everything stays as it was.
async function act(action, fields = {}) {
  if (state.busy) return;
  state.busy = true;
  try {
    const token = sessionStorage.getItem("token");
    const reply = await fetch(`api/${action}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", ...(token ? { Authorization: `Bearer ${token}` } : {}) },
      body: JSON.stringify({ name: state.name, ...fields }),
      signal: AbortSignal.timeout(30000),
    });
    const body = await reply.json();
    if (reply.ok) {
      localStorage.setItem("name", state.name);
      show(body);
    } else if (reply.status === 401) {
      $("token-field").hidden = false;
      welcome(token ? "That token is not the right one." : "This server needs its token.");
    } else if (state.view) {
      complain(`Not saved. ${body.detail}`);
    } else {
      welcome(body.detail);
    }
  } catch {
    const message = "The server does not answer. Try again once it is back";
    if (state.view) complain(`${message}: this has not been confirmed, and your choice is still here.`);
    else welcome(`${message}.`);
  } finally {
    state.busy = false;
  }
}

function welcome(message = "") {
  state.view = null;
  complain(message);
  for (const part of all("#standing, #tools, #task, #done, #undone, footer")) part.hidden = true;
  $("welcome").hidden = false;
  $("name").value = state.name ?? "";
  $("name").focus();
}

function show(view) {
  const { pair, progress } = (state.view = view);
  complain("");
  $("welcome").hidden = true;
  for (const part of all("#standing, #tools, footer")) part.hidden = false;
  for (const part of all("#task, #choices, .for-task")) part.hidden = !pair;
  $("done").hidden = Boolean(pair);
  $("undone").hidden = !pair?.vote;
  $("leave").textContent = state.name;
  Object.assign($("bar"), { max: progress.wanted || 1, value: progress.votes });
  $("counts").textContent = `${progress.votes} of ${progress.wanted} votes · ${progress.yours} by you`;
  $("undo").disabled = !progress.last;
  document.activeElement.blur();
  if (pair) {
    $("task").dataset.pair = pair.id;
    drawTexts();
    all(".ratings").forEach((box, side) => drawRatings(box, view.attributes, pair.vote?.ratings[side] ?? {}));
    $("why").value = pair.vote?.justification ?? "";
    choose(pair.vote?.strength ?? null);
    document.querySelector("main").scrollTo(0, 0);
    document.querySelector("main").focus(); // so that the arrow keys scroll it
  } else {
    drawEnd(progress);
  }
}

function drawEnd({ votes, wanted, open_to_you: open, skipped }) {
  $("done-title").textContent = votes === wanted ? "All done. Thank you!" : "Nothing for you just now";
  $("done-text").textContent =
    votes === wanted ? "Every pair has its votes."
    : open ? "You have skipped the pairs that are left, or others have them open."
    : "You have voted on every pair that you can. The rest of the votes are for other people.";
  $("skipped").hidden = !(skipped && open);
  $("again").hidden = !open;
}

function drawTexts() {
  // `html` was made by the server, which escapes all of the text's own markup.
  const fill = (box, { text, html }) => {
    if (state.raw) box.replaceChildren(element("div", { className: "plain" }, text));
    else box.innerHTML = html;
    return box;
  };
  const { turns, responses } = state.view.pair;
  $("conversation").replaceChildren(
    ...turns.map((turn) =>
      element("div", { className: turn.role === "user" ? "turn user" : "turn" },
        element("h2", {}, turn.role), fill(element("div", { className: "text", dir: "auto" }), turn))),
  );
  all("#responses .text").forEach((box, side) => fill(box, responses[side]));
}

function drawRatings(box, attributes, given) {
  box.replaceChildren(...attributes.map((attribute) => {
    const buttons = [0, 1, 2, 3, 4].map((value) => element("button", {
      name: attribute,
      value,
      ariaLabel: `${attribute} ${value}`,
      ariaPressed: String(given[attribute] === value),
      onclick() {
        const wasOn = this.ariaPressed === "true";
        for (const button of buttons) button.ariaPressed = String(button === this && !wasOn);
      },
    }, String(value)));
    return element("div", {}, element("span", {}, attribute), ...buttons);
  }));
}

function choose(strength) {
  state.strength = strength;
  for (const button of all("[data-strength]")) button.ariaPressed = String(Number(button.dataset.strength) === strength);
  const side = strength === null || strength === -100 ? null : Number(strength > 0);
  all("#responses article").forEach((article, index) => article.classList.toggle("preferred", index === side));
  $("save").disabled = strength === null;
}

function toggle(button) {
  button.ariaPressed = String(button.ariaPressed !== "true");
  return button.ariaPressed === "true";
}

$("welcome").onsubmit = (event) => {
  event.preventDefault();
  state.name = $("name").value.trim();
  if ($("token").value) sessionStorage.setItem("token", $("token").value.trim());
  act("next");
};
$("save").onclick = () => act("vote", {
  pair: state.view.pair.id,
  strength: state.strength,
  justification: $("why").value.toWellFormed?.() ?? $("why").value,
  ratings: all(".ratings").map((box) =>
    Object.fromEntries(all("[aria-pressed=true]", box).map((button) => [button.name, Number(button.value)]))),
});
$("skip").onclick = () => act("skip", { pair: state.view.pair.id });
$("undo").onclick = () => act("undo", { pair: state.view.progress.last });
$("skipped").onclick = () => act("skipped");
$("again").onclick = () => act("next");
$("leave").onclick = () => welcome();
$("guide").onclick = () => $("help").showModal();
$("close").onclick = () => $("help").close();
$("raw").onclick = () => {
  state.raw = toggle($("raw"));
  if (state.view.pair) drawTexts();
};
$("rate").onclick = () => {
  const open = toggle($("rate"));
  for (const box of all(".ratings")) box.hidden = !open;
  if (open) all(".ratings")[0].scrollIntoView({ block: "nearest" });
};
for (const button of all("[data-strength]")) button.onclick = () => choose(Number(button.dataset.strength));

// A click leaves no button focused, so that Enter saves. One reached with Tab keeps Enter for itself.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  if (state.view) document.querySelector("main").focus();
});
document.addEventListener("keydown", (event) => {
  if (!state.view || $("help").open || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const key = event.key.toLowerCase();
  let target = { s: $("skip"), u: $("undo"), r: $("rate"), t: $("raw"), j: $("why"), "?": $("guide"), enter: $("save") }[key];
  target ??= all("[data-key]").find((button) => [key, event.code.replace("Digit", "")].includes(button.dataset.key));
  if (event.target === $("why")) {
    if (key === "escape" || (key === "enter" && !event.shiftKey)) document.querySelector("main").focus();
    if (key !== "enter" || event.shiftKey) return;
  }
  if (!target?.offsetParent || (key === "enter" && event.target.matches("button"))) return;
  event.preventDefault();
  if (event.repeat) return;
  if (target === $("why")) target.focus();
  else target.click();
});

function start() {
  const linked = location.hash.match(/^#token=(.+)/);
  if (linked) {
    sessionStorage.setItem("token", linked[1].replace(/%(20|22|3C|3E|60)/g, decodeURIComponent)); // all that a browser escapes
    history.replaceState(null, "", location.pathname);
  }
  if (state.name) act("next");
  else welcome();
}
addEventListener("hashchange", start);
start();
