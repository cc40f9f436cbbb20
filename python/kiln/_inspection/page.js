"use strict";
// All of the report reaches the page through textContent, never as markup.
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const ROW_HEIGHT = 20;
const state = { program: null, line: null, step: null, shown: [], lines: new Map() };

const keyOf = (file, line) => `${line}:${file}`;
const mebibytes = (bytes) => `${(bytes / 2 ** 20).toFixed(1)} MiB`;
const percent = (part) => `${(100 * part).toFixed(part < 0.1 ? 1 : 0)}%`;
const duration = (s) => (s >= 1e-3 ? `${(s * 1e3).toFixed(2)} ms` : `${(s * 1e6).toFixed(1)} µs`);
const most = (steps, field) => steps.reduce((best, step) => Math.max(best, step[field]), 0);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function bar(text, part, colour) {
  const made = element("span", "bar", text);
  made.style.setProperty("--part", `${100 * Math.min(part || 0, 1)}%`);
  made.style.setProperty("--fill", `var(--${colour})`);
  return made;
}

function ceilingBar(step, kind) {
  const part = step.seconds ? step[kind] / step.seconds / report.ceilings[step.device][kind] : 0;
  return bar(part ? percent(part) : "", part, "cool");
}

// Only the rows in sight exist.
function drawRows() {
  const first = Math.floor(byId("steps").scrollTop / ROW_HEIGHT);
  const inSight = state.shown.slice(first, first + Math.ceil(innerHeight / ROW_HEIGHT));
  const rows = inSight.map((step, k) => {
    const row = element(
      "div", step === state.step ? "step chosen" : "step",
      element("span", "number", step.number),
      element("span", step.fallback ? "fallback" : "", step.name),
      bar(step.seconds ? duration(step.seconds) : "", step.seconds / state.program.longest, "heat"),
      ceilingBar(step, "bytes"), ceilingBar(step, "operations"));
    row.style.top = `${(first + k) * ROW_HEIGHT}px`;
    row.onclick = () => chooseStep(step);
    return row;
  });
  byId("rows").replaceChildren(...rows);
}

function listSteps() {
  const all = state.program.steps;
  state.shown = all.filter((step) => !state.line || step.keys.has(state.line));
  if (byId("slowest").checked) state.shown.sort((a, b) => b.seconds - a.seconds);
  byId("shown").textContent = `${state.shown.length} of ${all.length}`;
  byId("rows").style.height = `${state.shown.length * ROW_HEIGHT}px`;
  byId("steps").scrollTop = 0;
  chooseStep(state.shown[0]);
}

function describe(step) {
  const ops = step.ops.map((op) =>
    `${op.name}(${op.operands})${op.is_backward ? ", for the gradient" : ""}  ${op.module}`);
  return [
    ...(step.fallback ? [`Left to PyTorch: ${step.fallback}`] : []),
    ...(step.cut ? [`Outside CUDA graphs: ${step.cut}`] : []),
    `On ${step.device}. It moves about ${mebibytes(step.bytes)}, with ${mebibytes(step.live_bytes)} alive.`,
    ...ops,
  ].join("\n");
}

function chooseStep(step) {
  state.step = step;
  drawRows();
  if (!step) return;
  byId("title").textContent = step.name;
  byId("ops").textContent = describe(step);
  byId("code").textContent = step.is_kernel ? state.program.sources[step.name] : "";
  byId("cursor").setAttribute("d", `M${(step.from + step.to) / 2} 0v100`);
  for (const [key, row] of state.lines) row.classList.toggle("chosen", step.keys.has(key));
  const row = state.lines.get(state.line ?? [...step.keys][0]);
  if (row && !state.line) row.scrollIntoView({ block: "center", inline: "start" });
}

function moveBy(distance) {
  const position = state.shown.indexOf(state.step) + distance;
  if (!state.shown[position]) return;
  const pane = byId("steps");
  const top = position * ROW_HEIGHT;
  pane.scrollTop = Math.min(top, Math.max(pane.scrollTop, top + ROW_HEIGHT - pane.clientHeight));
  chooseStep(state.shown[position]);
}

// A fused kernel's time is shared evenly among its lines.
function drawSource() {
  const { steps, total } = state.program;
  const seconds = new Map();
  for (const step of steps) {
    for (const key of step.keys) seconds.set(key, (seconds.get(key) ?? 0) + step.seconds / step.keys.size);
  }
  state.lines.clear();
  byId("source").replaceChildren();
  for (const [file, lines] of Object.entries(report.files)) {
    const block = element("div", "", element("div", "file", report.titles[file]));
    block.firstChild.title = file;
    for (const [number, text] of Object.entries(lines)) {
      const key = keyOf(file, number);
      const part = seconds.get(key) / total;
      const row = element("div", "line", element("span", "number", number),
                          bar(part ? percent(part) : "", part, "heat"), element("span", "", text));
      row.classList.toggle("gap", !(number - 1 in lines));
      block.append(row);
      if (!seconds.has(key)) continue;
      row.classList.add("used");
      row.onclick = () => {
        state.line = state.line === key ? null : key;
        listSteps();
      };
      state.lines.set(key, row);
    }
    byId("source").append(block);
  }
}

function drawMemory() {
  const { steps, total } = state.program;
  const peak = most(steps, "live_bytes");
  let x = 0;
  const outline = steps.map((step) => {
    step.from = x;
    step.to = x += 1000 * (total ? step.seconds / total : 1 / steps.length);
    return `V${(100 - (95 * step.live_bytes) / (peak || 1)).toFixed(1)}H${x.toFixed(2)}`;
  });
  byId("area").setAttribute("d", `M0 100${outline.join("")}V100Z`);
  byId("peak").textContent = `peak ${mebibytes(peak)}, without arguments and weights`;
}

function chooseProgram(program) {
  Object.assign(state, { program, line: null });
  const ceilings = Object.entries(report.ceilings).map(([device, rates]) =>
    `${device} ceilings: ${(rates.bytes / 1e9).toFixed(0)} GB/s, ${(rates.operations / 1e9).toFixed(0)} GFLOP/s`);
  const fallbacks = program.steps.filter((step) => step.fallback).length;
  byId("facts").textContent = [`${fallbacks} left to PyTorch`, ...ceilings].join(" · ");
  drawSource();
  drawMemory();
  listSteps();
}

report.programs.forEach((program, number) => {
  program.steps.forEach((step, k) => {
    step.number = k;
    step.keys = new Set(step.ops.filter((op) => op.file).map((op) => keyOf(op.file, op.line)));
  });
  program.total = program.steps.reduce((sum, step) => sum + step.seconds, 0);
  program.longest = most(program.steps, "seconds");
  const time = program.total ? duration(program.total) : "not run";
  byId("programs").add(new Option(`Program ${number}: ${program.steps.length} steps, ${time}`));
});
document.title = byId("name").textContent = `Kiln: ${report.name}`;
byId("summary").textContent = report.summary;
byId("more").open = report.events.length > 0 || report.programs.length === 0;
if (report.programs.length > 0) {
  byId("programs").selectedIndex = Math.max(report.programs.findIndex((program) => program.total), 0);
  byId("programs").onchange = () => chooseProgram(report.programs[byId("programs").selectedIndex]);
  byId("slowest").onchange = listSteps;
  byId("steps").onscroll = drawRows;
  byId("steps").onkeydown = (event) => {
    const distance = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!distance) return;
    event.preventDefault();
    moveBy(distance);
  };
  byId("memory").onclick = (event) => {
    const box = byId("memory").getBoundingClientRect();
    const x = (1000 * (event.clientX - box.left)) / box.width;
    chooseStep(state.program.steps.find((step) => x <= step.to));
  };
  byId("programs").onchange();
}
