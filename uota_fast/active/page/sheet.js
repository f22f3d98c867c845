"use strict";
const sheet = JSON.parse(document.getElementById("sheet").textContent);
const boxes = Array.from(document.querySelectorAll("main input"));
const names = document.getElementById("names");
const saveButton = document.getElementById("save");
const isChecked = (box) => box.classList.contains("checked");
let unsaved = false;

function showStatus(note = "") {
  const checked = boxes.filter(isChecked).length;
  const rest = checked < boxes.length ? "; the others are saved as suggested" : "";
  document.getElementById("status").textContent = `${checked} of ${boxes.length} checked${rest}. ${note}`;
}

// The browser keeps what was typed, so a reload or a closed tab loses nothing. It may refuse to.
function restore() {
  try {
    JSON.parse(localStorage.getItem(sheet.id) ?? "[]").forEach((answer, index) => {
      if (answer === null) return;
      boxes[index].value = answer;
      boxes[index].classList.add("checked");
      offer(answer);
    });
  } catch {}
}

function check(box) {
  box.classList.add("checked");
  unsaved = true;
  try {
    localStorage.setItem(sheet.id, JSON.stringify(boxes.map((each) => (isChecked(each) ? each.value : null))));
  } catch {}
  showStatus();
}

function offer(name) {
  if (name && !Array.from(names.options).some((option) => option.value === name)) names.append(new Option("", name));
}

function goTo(index) {
  const next = boxes[Math.max(index, 0)] ?? saveButton;
  next.focus({ preventScroll: true });
  next.closest(".card")?.scrollIntoView({ block: "nearest" });
}

function save() {
  const asText = (cell) => (/^'*\s*[=+\-@]/.test(cell) ? `'${cell}` : cell); // or a spreadsheet would run it
  const quoted = (cell) => (/[",;\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const rows = sheet.cells.map(([path, suggestion], index) => [path, asText(boxes[index].value.trim()), suggestion]);
  const text = [sheet.columns, ...rows].map((row) => `${row.map(quoted).join(",")}\r\n`).join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = sheet.file;
  link.click();
  unsaved = false;
  showStatus("Saved to your downloads: give that file to uota teach.");
}

boxes.forEach((box, index) => {
  box.addEventListener("focus", () => box.select());
  box.addEventListener("input", () => check(box));
  box.addEventListener("blur", () => offer(box.value.trim()));
  box.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    const shortcuts = { KeyU: sheet.unknown, KeyR: boxes[index - 1]?.value, KeyN: "" };
    const answer = event.altKey && !event.ctrlKey ? shortcuts[event.code] : undefined;
    if (event.key !== "Enter" && answer === undefined) return;
    event.preventDefault();
    if (event.key === "Enter" && event.shiftKey) return goTo(index - 1);
    box.value = answer ?? box.value;
    check(box);
    goTo(index + 1);
  });
});

saveButton.addEventListener("click", save);
addEventListener("keydown", (event) => {
  if ((event.ctrlKey || event.metaKey) && event.key?.toLowerCase() === "s") {
    event.preventDefault();
    save();
  }
});
addEventListener("beforeunload", (event) => {
  if (unsaved) event.preventDefault();
});

restore();
showStatus();
goTo(boxes.findIndex((box) => !isChecked(box)));
