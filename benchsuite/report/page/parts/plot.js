// What all charts share: plotly.js itself, the page's colours, and text escaping.

function unpacked(element) {
  const text = atob(element.textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const headers = { "Content-Type": "text/javascript; charset=utf-8" };
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")), { headers });
}

// A browser compiles a script from a URL in the background. An inline script would freeze the page.
async function loadPlotly() {
  const src = URL.createObjectURL(await unpacked(document.getElementById("plotly")).blob());
  await new Promise(onload => document.head.append(Object.assign(document.createElement("script"), { src, onload })));
}

// Plotly takes neither variables nor light-dark(), so an element resolves them.
const palette = new Map();
function colour(name, opacity = 1) {
  if (!palette.has(name)) {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = `var(--${name})`;
    palette.set(name, getComputedStyle(probe).color.match(/[\d.]+/g).slice(0, 3).join(","));
    probe.remove();
  }
  return `rgba(${palette.get(name)},${opacity})`;
}

const ink = (name, opacity) => colour(/^c\d$/.test(name) ? `${name}-ink` : name, opacity);

// Plotly reads tags and links in any text, and %{...} and $...$ in some.
const literal = text => text.replace(/[&<>%$]/g, character => `&#${character.charCodeAt(0)};`);
// Plotly does not wrap a tooltip, and cuts what is wider than its chart.
const wrapped = (line, width) => line.match(new RegExp(`\\S.{0,${width - 1}}(?=\\s|$)|\\S{1,${width}}`, "gu")) ?? [];
const tooltip = (...lines) => lines.flatMap(line => wrapped(line, innerWidth < 700 ? 34 : 70)).map(literal).join("<br>");
const shortened = (text, most) => (text.length <= most ? text : `${text.slice(0, Math.max(most - 1, 0))}…`);

function axis(title, settings = {}) {
  const lines = { gridcolor: colour("rule"), linecolor: colour("rule"), zeroline: false };
  return { title: { text: title, standoff: 8 }, automargin: true, ...lines, ...settings };
}

function draw(plot, traces, layout, config = {}) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("text") };
  const usual = {
    font,
    width: plot.clientWidth,
    height: 340,
    margin: { l: 10, r: 10, t: 26, b: 10 },
    paper_bgcolor: colour("panel"),
    plot_bgcolor: colour("panel"),
    hovermode: "closest",
    // A finger that drags over a chart must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    hoverlabel: { font, bgcolor: colour("page"), bordercolor: colour("muted"), align: "left" },
    // The toolbar is above the chart.
    legend: { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom" },
    modebar: { bgcolor: colour("panel"), color: colour("muted"), activecolor: colour("link") },
  };
  plot.style.height = `${layout.height ?? usual.height}px`;
  const buttons = { displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
  return Plotly.react(plot, traces, { ...usual, ...layout }, { ...buttons, ...config });
}
