// A flame chart, drawn as bars. Zooming redraws only the frames inside the chosen one that are wide enough to see.

const ROW_PX = 22, CHARACTER_PX = 6.5;

// Numbered siblings differ in their last characters.
function fitted(label, room) {
  const ending = label.match(/[\d._]+$/)?.[0] ?? "";
  if (label.length <= room || ending.length >= room) return shortened(label, room);
  return shortened(label, room - ending.length) + ending;
}

class Flame {
  constructor(figure, data) {
    Object.assign(this, data, { figure, plot: figure.querySelector(".plot"), zoomed: 0 });
    this.children = data.parents.map(() => []);
    this.depths = [];
    this.starts = [];
    const ends = [];
    data.parents.forEach((parent, frame) => {
      this.depths[frame] = parent < 0 ? 0 : this.depths[parent] + 1;
      ends[frame] = this.starts[frame] = parent < 0 ? 0 : ends[parent];
      if (parent < 0) return;
      ends[parent] += data.ms[frame];
      this.children[parent].push(frame);
    });
    this.plot.addEventListener("keydown", event => this.pressed(event));
    figure.querySelector(".reset").addEventListener("click", () => this.zoom(0));
    figure.querySelector(".reset").addEventListener("keydown", event => event.key !== "Enter" && this.pressed(event));
  }

  lineage(frame) {
    return frame < 0 ? [] : [frame, ...this.lineage(this.parents[frame])];
  }

  async draw() {
    const { zoomed, selected, ms, starts, plot } = this;
    const pxPerMs = plot.clientWidth / ms[zoomed];
    const wanted = new Set(this.lineage(selected));
    const shown = this.lineage(zoomed).reverse();
    for (let at = shown.length - 1; at < shown.length; at++) {
      shown.push(...this.children[shown[at]].filter(frame => ms[frame] * pxPerMs > 0.5 || wanted.has(frame)));
    }
    const widths = shown.map(frame => Math.min(ms[frame], ms[zoomed]));
    const lefts = shown.map(frame => Math.max(starts[frame] - starts[zoomed], 0));
    const room = widths.map(width => Math.floor((width * pxPerMs - 6) / CHARACTER_PX));
    const named = shown.map((_, at) => at).filter(at => room[at] >= 3);
    const rows = Math.max(...this.depths) + 1;
    const bars = {
      type: "bar", orientation: "h", width: 1, hoverinfo: "text", customdata: shown,
      base: lefts, x: widths, y: shown.map(frame => this.depths[frame]),
      hovertext: shown.map(frame => tooltip(this.details[frame])),
      marker: { color: shown.map(frame => colour(this.colours[frame])), line: { color: colour("panel"), width: widths.map(width => (width * pxPerMs > 4 ? 1 : 0)) } },
    };
    const labels = {
      type: "scatter", mode: "text", textposition: "middle right", hoverinfo: "skip", textfont: { size: 11 },
      x: named.map(at => lefts[at] + 3 / pxPerMs), y: named.map(at => bars.y[at]),
      text: named.map(at => literal(fitted(this.labels[shown[at]], room[at]))),
    };
    const outline = [shown.indexOf(selected)].filter(at => at >= 0).map(at => ({
      type: "rect", x0: lefts[at], x1: lefts[at] + widths[at], y0: bars.y[at] - 0.5, y1: bars.y[at] + 0.5,
      line: { color: colour("text"), width: 2 },
    }));
    const first = !plot.on;
    await draw(plot, [bars, labels], {
      height: rows * ROW_PX + 26, margin: { l: 1, r: 1, t: 2, b: 24 }, showlegend: false, shapes: outline,
      xaxis: axis("", { range: [0, ms[zoomed]], fixedrange: true, automargin: false, showgrid: false, ticksuffix: " ms" }),
      yaxis: { range: [rows - 0.5, -0.5], fixedrange: true, visible: false },
    }, { displayModeBar: false, doubleClick: false });
    if (first) {
      plot.on("plotly_click", event => {
        plot.focus({ preventScroll: true }); // Plotly keeps a click from moving the focus.
        this.zoom(event.points[0].customdata);
      });
    }
    this.figure.querySelector("output").textContent = this.details[selected];
  }

  zoom(frame) {
    this.zoomed = this.selected = frame;
    return this.draw();
  }

  // Zooms to a layer's widest frame. A leaf is shown with its siblings, for scale.
  find(path) {
    const frames = this.paths.flatMap((other, frame) => (other === path ? [frame] : []));
    this.selected = frames.reduce((best, frame) => (this.ms[frame] > this.ms[best] ? frame : best));
    this.zoomed = this.children[this.selected].length ? this.selected : this.parents[this.selected];
    this.plot.focus();
    this.draw();
  }

  pressed(event) {
    const { selected, ms } = this;
    const siblings = this.children[this.parents[selected]] ?? [selected];
    const moves = {
      ArrowUp: () => Math.max(this.parents[selected], 0),
      ArrowDown: () => this.children[selected].toSorted((one, other) => ms[other] - ms[one])[0],
      ArrowLeft: () => siblings[siblings.indexOf(selected) - 1],
      ArrowRight: () => siblings[siblings.indexOf(selected) + 1],
    };
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter" || event.key === "Escape") this.zoom(event.key === "Enter" ? selected : 0);
    else if (event.key in moves) {
      this.selected = moves[event.key]() ?? selected;
      if (!this.lineage(this.selected).includes(this.zoomed)) this.zoomed = this.selected;
      this.draw();
    } else return;
    event.preventDefault();
  }
}
