"use strict";

// The keyboard shortcuts, which act through the functions and buttons of page.js.
// Keys go by their place on the keyboard, so that they work in any layout.
const WORD_MILLISECONDS = 600;
let waiting = null; // a letter's shortcut, which waits to see whether the letter begins a word

document.addEventListener("keydown", (event) => {
  if (!state.view || $("help").open || event.isComposing || event.key === "Shift") return;
  const code = event.code.replace(/^(Key|Digit|Numpad)/, "");
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const isLetter = /^(\p{L}|Dead|Process)$/u.test(event.key) && !hasModifier;
  if (waiting) {
    const continuesWord = (isLetter || code === "Space") && !/^(\d|J)$/.test(code) && event.key !== waiting.key;
    settle(continuesWord && state.view.pair);
  }
  let handle = null;
  if (code === "Escape") handle = stopWriting;
  else if (code === "Enter" && (event.ctrlKey || event.metaKey)) handle = saveByKey;
  else if (state.writing) {
    const presses = event.target.matches("button") && ["Enter", "Space"].includes(code);
    const types = event.key.length === 1 || ["Enter", "Backspace", "Dead", "Process"].includes(event.key);
    if (types && !presses && !hasModifier) $("why").focus();
  } else if (!hasModifier) {
    handle = ratingKey(code, document.activeElement.closest(".ratings > div")) ?? shortcut(code, event);
    if (isLetter && state.view.pair && (!handle || event.shiftKey)) return startWriting();
  }
  if (!handle) return;
  event.preventDefault();
  if (event.repeat) return;
  if (!/^[A-IK-Z]$/.test(code)) handle();
  else waiting = { key: event.key, handle, timer: setTimeout(settle, WORD_MILLISECONDS) };
});
document.addEventListener("pointerdown", () => waiting && settle());

function settle(beginsWord = false) {
  const { key, handle, timer } = waiting;
  waiting = null;
  clearTimeout(timer);
  if (!beginsWord) return handle();
  startWriting();
  document.execCommand("insertText", false, key);
}

function ratingKey(code, row) {
  if (!row) return null;
  const rows = all(".ratings > div");
  const move = (step) => rows[rows.indexOf(row) + step]?.focus();
  if (/^[0-4]$/.test(code)) {
    return () => {
      rate(row, Number(code));
      if (row === rows.at(-1)) stopWriting(); // the digits choose again
      else move(1);
    };
  }
  if (/^\d$/.test(code)) return () => {}; // a slip here must not change the choice
  return { ArrowDown: () => move(1), ArrowUp: () => move(-1), Backspace: () => rate(row, null), R: stopWriting }[code];
}

function shortcut(code, event) {
  if (code === "J" && state.view.pair) return startWriting;
  if (code === "R" && state.view.pair) {
    return () => {
      showRatings(true);
      all(".ratings > div")[0].focus();
    };
  }
  if (code === "Enter") {
    const pressesSomething = event.target.matches("summary, button:not([data-strength])"); // reached with Tab
    return pressesSomething ? null : saveByKey;
  }
  const named = { S: "skip", U: "undo", T: "raw", D: "flip", Slash: "guide" }[event.key === "?" ? "Slash" : code];
  const button = named ? $(named) : all("[data-key]").find((choice) => choice.dataset.key === code);
  if (!button?.checkVisibility({ visibilityProperty: true })) return null;
  return button.disabled ? () => {} : () => button.click();
}
