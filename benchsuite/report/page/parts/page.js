// Shows the view that the address names, and keeps its charts drawn.

const front = document.getElementById("front"), view = document.getElementById("view");
const drawers = new WeakMap();
const place = { scroll: 0, focus: null };
let shown = front, latestDraw = 0, loading;

function drawerOf(figure) {
  if (!drawers.has(figure)) {
    const data = JSON.parse(figure.querySelector("script").textContent);
    const plot = figure.querySelector(".plot");
    drawers.set(figure, data.kind === "flame" ? new Flame(figure, data) : { draw: () => charts[data.kind](plot, data) });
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

async function route() {
  const hash = location.hash;
  const packed = document.getElementById(`packed-${hash.slice(1)}`);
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
  (packed ? view.querySelector("h1") : place.focus)?.focus({ preventScroll: true });
  scrollTo(0, packed ? 0 : place.scroll);
  await drawAll();
}

function recolour() {
  palette.clear();
  drawAll();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", recolour);
document.getElementById("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches) ? "light" : "dark";
  recolour();
});

document.addEventListener("click", ({ target }) => {
  if (!target.matches(".find") || !window.Plotly) return;
  const flame = [...shown.querySelectorAll('[data-chart="flame"]')].at(-1);
  drawerOf(flame).find(target.textContent);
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
