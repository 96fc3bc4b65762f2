// Keeps the page current in place, so that focus, selection and order hold, and says so when it cannot.
const REFRESH_MS = 2000;
const STALE_MS = 6000;
const CAUSES = { token: "This token is no longer accepted.", silence: "This coordinator is not answering." };

// It is built anew, since fetch refuses the credentials that the address bar may hold.
const address = location.origin + location.pathname + location.search;
const [main, tip, stale, signIn] = ["main", "#tip", "#stale", "#sign-in"].map((name) => document.querySelector(name));
let freshAt = Date.now();
// Why the last refresh failed, if it did.
let failure = null;
// The chart and the bar that the tip is for.
let pointed = null;

// Each child under its data-key, or else under its tag and its place among those of that tag.
function keyed(parent) {
  const counts = {};
  const keyOf = ({ dataset, nodeName }) => {
    if (dataset?.key !== undefined) return `${nodeName}:${dataset.key}`;
    counts[nodeName] = (counts[nodeName] ?? 0) + 1;
    return `${nodeName} ${counts[nodeName]}`;
  };
  return new Map(Array.from(parent.childNodes, (child) => [keyOf(child), child]));
}

// Only the part that differs is replaced, so a selection in the rest stays.
function updateText(live, text) {
  const old = live.data;
  let [start, end] = [0, 0];
  const shared = Math.min(old.length, text.length);
  while (start < shared && old[start] === text[start]) start++;
  while (start + end < shared && old.at(-1 - end) === text.at(-1 - end)) end++;
  live.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}

function update(live, fresh) {
  if (live.isEqualNode(fresh)) return;
  if (live instanceof Text) return updateText(live, fresh.data);
  for (const name of live.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) live.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  }
  const [had, wanted, isSteady] = [keyed(live), keyed(fresh), live.hasAttribute("data-steady")];
  had.forEach((child, key) => wanted.has(key) || child.remove());
  let next = live.firstChild;
  for (const [key, child] of wanted) {
    const kept = had.get(key);
    if (kept) update(kept, child);
    if (!kept) live.insertBefore(child, isSteady ? null : next);
    else if (kept === next) next = next.nextSibling;
    else if (!isSteady) (live.moveBefore ?? live.insertBefore).call(live, kept, next);
  }
}

async function refresh() {
  const url = new URL(address);
  url.searchParams.set("colours", main.dataset.colours);
  try {
    const response = await fetch(url, { headers: { "x-quotapool-refresh": "1" }, signal: AbortSignal.timeout(STALE_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.status === 401) failure = "token";
    else if (response.status >= 500) failure = "silence";
    else {
      update(main, page.querySelector("main"));
      [freshAt, failure] = [Date.now(), null];
    }
  } catch {
    failure = "silence";
  }
  showAge();
  showTip();
}

function say(id, text) {
  const element = document.getElementById(id);
  if (element.textContent !== text) element.textContent = text;
}

function showAge() {
  const seconds = Math.round((Date.now() - freshAt) / 1000);
  const isStale = failure !== null || seconds * 1000 > STALE_MS;
  document.body.classList.toggle("stale", isStale);
  [stale.hidden, signIn.hidden] = [!isStale, failure !== "token"];
  say("live", isStale ? "Not live" : "Live");
  say("cause", CAUSES[failure] ?? "");
  say("age", `These figures are ${seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`} old.`);
}

function barsOf(chart) {
  return chart.querySelectorAll("[data-tip]");
}

function showTip() {
  const bar = pointed?.chart.isConnected && barsOf(pointed.chart)[pointed.index];
  document.querySelector(".pointed")?.classList.remove("pointed");
  tip.hidden = !bar;
  if (!bar) return;
  bar.classList.add("pointed");
  tip.textContent = bar.dataset.tip;
  const { left, right, top } = bar.getBoundingClientRect();
  const x = right + 8 + tip.offsetWidth < innerWidth ? right + 8 : Math.max(0, left - 8 - tip.offsetWidth);
  tip.style.translate = `${scrollX + x}px ${scrollY + top}px`;
}

function point(chart, index) {
  pointed = chart && { chart, index: Math.min(Math.max(index, 0), barsOf(chart).length - 1) };
  showTip();
}

for (const type of ["pointermove", "pointerdown"]) {
  addEventListener(type, ({ target, clientX }) => {
    const chart = target.closest?.("svg");
    const box = chart?.getBoundingClientRect();
    point(chart, chart && Math.floor(((clientX - box.left) / box.width) * barsOf(chart).length));
  });
}
addEventListener("focusin", ({ target }) => pointed?.chart === target || point(target.closest("svg"), Infinity));
addEventListener("keydown", ({ target, key }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step && target.matches("svg")) point(target, (pointed?.index ?? Infinity) + step);
});
// Loading the page again has the browser ask for a token.
signIn.href = address;
document.addEventListener("visibilitychange", showAge);
setInterval(showAge, 500);

async function keepCurrent() {
  if (!document.hidden) await refresh();
  setTimeout(keepCurrent, REFRESH_MS);
}
setTimeout(keepCurrent, REFRESH_MS);
