// Keeps the edits in the browser's storage, and saves the checked pages as JSON Lines.
const { key, target } = document.querySelector("header").dataset;
const forms = [...document.forms];
const boxesOf = (form) => [...form.querySelectorAll("textarea")];
const checked = () => forms.filter((form) => form.elements.checked.checked);
let isKept = true;
let isSaved = true;

function validate(box) {
  try {
    if (box.dataset.kind.includes("json") && (box.value.trim() || box.dataset.kind.includes("required"))) JSON.parse(box.value);
    box.setCustomValidity("");
  } catch {
    box.setCustomValidity('This field takes JSON, such as 12.50, true, "text" or [1, 2].');
  }
}

// Values stay pieces of JSON text, since parsing would turn 12.50 into 12.5.
function targetOf(form) {
  const root = new Map();
  for (const box of boxesOf(form)) {
    const keys = JSON.parse(box.dataset.keys);
    const text = box.dataset.kind.includes("json") ? box.value.replace(/\s*\n\s*/g, " ").trim() : JSON.stringify(box.value);
    if (!keys.length) return text;
    if (!box.value.trim() && !box.dataset.kind.includes("required")) continue;
    const inner = (object, name) => object.get(name) ?? object.set(name, new Map()).get(name);
    keys.slice(0, -1).reduce(inner, root).set(keys.at(-1), text);
  }
  const written = (value) =>
    value instanceof Map ? `{${[...value].map(([name, item]) => `${JSON.stringify(name)}: ${written(item)}`).join(", ")}}` : value;
  return written(root);
}

function refresh() {
  for (const form of forms) {
    boxesOf(form).forEach(validate);
    if (!form.checkValidity()) form.elements.checked.checked = false;
  }
  const warning = isKept ? "" : ". This browser keeps no edits, so save before you leave";
  document.querySelector("#status").textContent = `${checked().length} of ${forms.length} checked${warning}`;
}

// Each page has an entry of its own, so that a second tab overwrites only what it changes.
function keep(form) {
  refresh();
  isSaved = false;
  try {
    const state = [form.elements.checked.checked, boxesOf(form).map((box) => box.value)];
    localStorage.setItem(key + form.dataset.row, JSON.stringify(state));
  } catch {
    isKept = false;
    refresh();
  }
}

function restore(form) {
  try {
    const [isChecked, values] = JSON.parse(localStorage.getItem(key + form.dataset.row)) ?? [false, []];
    form.elements.checked.checked = isChecked;
    values.forEach((value, place) => (boxesOf(form)[place].value = value));
  } catch {
    isKept = false;
  }
}

function save() {
  const lines = checked().map((form) => `${form.dataset.row.slice(0, -1)}, ${JSON.stringify(target)}: ${targetOf(form)}}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "reviewed.jsonl" }).click();
  isSaved = true;
}

function turnTo(form) {
  (form?.querySelector(".doubtful") ?? form?.querySelector("textarea"))?.focus();
  form?.scrollIntoView();
}

document.addEventListener("input", (event) => keep(event.target.form));
document.addEventListener("submit", (event) => event.preventDefault());
document.querySelector("#save").addEventListener("click", save);
window.addEventListener("beforeunload", (event) => isKept || isSaved || event.preventDefault());
document.addEventListener("keydown", (event) => {
  const form = event.target.closest("form");
  const place = forms.indexOf(form);
  const isCommand = event.ctrlKey || event.metaKey;
  if (isCommand && event.key === "s") save();
  else if (event.altKey && event.key === "ArrowDown") turnTo(forms[place + 1]);
  else if (event.altKey && event.key === "ArrowUp") turnTo(forms[place - 1]);
  else if (isCommand && event.key === "Enter" && form) {
    form.elements.checked.checked = form.reportValidity();
    keep(form);
    if (form.elements.checked.checked) turnTo(forms[place + 1]);
  } else return;
  event.preventDefault();
});
forms.forEach(restore);
refresh();
turnTo(forms.find((form) => !form.elements.checked.checked));
