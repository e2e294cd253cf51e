// Shows the view that the address names, and keeps its charts drawn.

const front = document.getElementById("front"), view = document.getElementById("view");
const drawers = new WeakMap();
const place = { scroll: 0, focus: null };
const frontTitle = document.title;
let shown = front, latestDraw = 0, loading;

function drawerOf(figure) {
  if (!drawers.has(figure)) {
    const data = JSON.parse(figure.querySelector("script").textContent);
    const plot = figure.querySelector(".plot");
    drawers.set(figure, data.kind === "flame" ? new Flame(figure, data) : { data, draw: () => charts[data.kind](plot, data) });
  }
  return drawers.get(figure);
}

// One chart at a time, so that the page stays responsive. A later call takes over from an earlier one.
async function drawAll() {
  const mine = ++latestDraw;
  document.body.ariaBusy = "true";
  for (const figure of shown.querySelectorAll("figure")) {
    if (figure.closest("details:not([open])")) continue;
    await (loading ??= loadPlotly());
    await new Promise(resolve => setTimeout(resolve));
    if (mine !== latestDraw) return;
    await drawerOf(figure).draw();
  }
  if (mine === latestDraw) document.body.ariaBusy = "false";
}

// A mail or chat program may have encoded more of a link, or less.
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

// After "~", a link tells its run from others of the same name. If only one run has that name, it needs no such part.
function viewNamed(link) {
  const views = [...document.querySelectorAll('[id^="packed-"]')].map(each => [decoded(each.id.slice("packed-".length)), each]);
  const stem = name => name.replace(/~[0-9a-f]+(\/\d+)?$/, "");
  const alike = views.filter(([name]) => stem(name) === stem(decoded(link)));
  return (alike.find(([name]) => name === decoded(link)) ?? (alike.length === 1 ? alike[0] : []))[1];
}

async function route() {
  const hash = location.hash;
  const packed = viewNamed(hash.slice(1));
  latestDraw++;
  document.body.ariaBusy = "true";
  const markup = packed ? await unpacked(packed).text() : "";
  if (hash !== location.hash) return;
  if (shown === front) Object.assign(place, { scroll: scrollY, focus: document.activeElement });
  for (const plot of view.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
  view.innerHTML = markup;
  view.querySelectorAll(".grid").forEach(makeInteractive);
  shown = packed ? view : front;
  front.hidden = Boolean(packed);
  view.hidden = document.getElementById("back").hidden = !packed;
  document.getElementById("unknown").hidden = Boolean(packed) || hash.length < 2;
  document.title = packed ? `${view.querySelector("h1").dataset.title} · benchsuite` : frontTitle;
  (packed ? view.querySelector("h1") : place.focus)?.focus({ preventScroll: true });
  scrollTo(0, packed ? 0 : place.scroll);
  await drawAll();
}

function recolour() {
  palette.clear();
  drawAll();
}

// A browser may refuse storage, as it does in a sandboxed frame.
function withStorage(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

const THEME = "benchsuite theme", style = document.documentElement.style;
style.colorScheme = withStorage(() => localStorage.getItem(THEME)) ?? "";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", recolour);
document.getElementById("theme").addEventListener("click", () => {
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches) ? "light" : "dark";
  withStorage(() => localStorage.setItem(THEME, style.colorScheme));
  recolour();
});

async function markDot(layer) {
  const figure = shown.querySelector('[data-chart="roofline"]');
  if (!figure) return;
  drawerOf(figure).data.marked = layer;
  await drawerOf(figure).draw();
  return figure;
}

// The clipboard needs a secure address. Without one, the text is selected for the reader to copy.
async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  const isCopied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  button.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

document.addEventListener("click", async ({ target }) => {
  if (target.matches(".copy")) return copy(target);
  if (!window.Plotly) return;
  if (target.matches(".dot")) (await markDot(target.dataset.layer)).scrollIntoView({ block: "center" });
  if (!target.matches(".find")) return;
  const flame = [...shown.querySelectorAll('[data-chart="flame"]')].at(-1);
  drawerOf(flame).find(target.textContent);
  markDot(target.textContent);
});
// plotly.js takes a second or two to load, so start while the reader chooses a run.
for (const type of ["pointerover", "focusin"]) {
  front.addEventListener(type, ({ target }) => target.matches("a") && (loading ??= loadPlotly()));
}
document.addEventListener("toggle", drawAll, true);
addEventListener("resize", drawAll);
addEventListener("hashchange", route);
history.scrollRestoration = "manual";
front.querySelectorAll(".grid").forEach(makeInteractive);
route();
