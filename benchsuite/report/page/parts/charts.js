// The other charts. Each takes its element and its data.

const column = (rows, key) => rows.map(row => row[key]);
const hueOf = number => `c${number % 7}`;
const rule = (place, line) => ({ type: "line", ...place, line: { color: colour("muted"), width: 1, ...line } });
const level = y => ({ xref: "paper", x0: 0, x1: 1, y0: y, y1: y });
const upright = x => ({ yref: "paper", y0: 0, y1: 1, x0: x, x1: x });
const callout = () => ({ arrowcolor: colour("text"), bgcolor: colour("page"), bordercolor: colour("muted") });

const charts = {
  roofline(plot, { groups, flops_per_s, bytes_per_s, marked }) {
    const ridge = flops_per_s / bytes_per_s;
    const intensities = groups.flatMap(([, , points]) => column(points, 0)).concat(ridge).sort((a, b) => a - b);
    const ends = [intensities[0] / 2, ridge, intensities.at(-1) * 2];
    const roof = {
      x: ends, y: ends.map(x => Math.min(flops_per_s, x * bytes_per_s)),
      mode: "lines", name: "roof", hoverinfo: "skip", line: { color: colour("text"), width: 1.5 },
    };
    const traces = groups.map(([name, hue, points]) => ({
      x: column(points, 0), y: column(points, 1), mode: "markers", name: literal(name),
      hoverinfo: "text", hovertext: points.map(point => tooltip(point[3], point[4])),
      marker: { color: ink(hue, 0.65), size: points.map(point => 5 + 30 * Math.sqrt(point[2])), line: { width: 0 } },
    }));
    // On a logarithmic axis, an annotation's place is the logarithm.
    const annotations = groups.flatMap(([, , points]) => points).filter(point => point[5] === marked).map(point => ({
      x: Math.log10(point[0]), y: Math.log10(point[1]), text: literal(shortened(point[5], 40)), ...callout(),
    }));
    return draw(plot, [roof, ...traces], {
      annotations,
      xaxis: axis("FLOPs per byte moved", { type: "log", dtick: "D2", tickformat: "~r" }),
      yaxis: axis("FLOP/s", { type: "log", dtick: "D2", tickformat: "~s" }),
    });
  },

  memory(plot, { points, kinds, peak }) {
    // A level lasts until the next point. Plotly's own stacking would merge the points that share a position.
    const x = column(points, 0);
    let tops = x.map(() => 0);
    const bands = kinds.map(([name, number, sizes], at) => ({
      x, y: (tops = tops.map((top, point) => top + sizes[point])), name, hoverinfo: "skip", mode: "lines",
      line: { shape: "hv", width: 0 }, fill: at ? "tonexty" : "tozeroy", fillcolor: ink(number < 7 ? hueOf(number) : "muted", 0.55),
    }));
    const curve = {
      x, y: column(points, 1), showlegend: false, mode: "lines", line: { shape: "hv", width: 1, color: colour("text", 0.7) },
      hoverinfo: "text", hovertext: points.map(point => tooltip(point[3], point[2])),
    };
    const annotations = [peak].filter(Boolean).map(([at, bytes, name, size]) => ({
      x: at, y: bytes, text: `peak: ${literal(size)}`, hovertext: literal(name), ax: at > 0.5 ? -50 : 50, ay: -18, ...callout(),
    }));
    return draw(plot, [...bands, curve], {
      showlegend: true, annotations,
      xaxis: axis("Share of the traced step", { range: [0, 1], tickformat: ".0%" }),
      yaxis: axis("", { rangemode: "tozero", tickformat: "~s", ticksuffix: "B" }),
    });
  },

  serving(plot, { points, limit_ms, chosen, unit }) {
    const traces = [...new Set(column(points, 2))].map((name, number) => {
      const own = points.filter(point => point[2] === name);
      return {
        x: column(own, 0), y: column(own, 1), mode: "markers", name: literal(name),
        hoverinfo: "text", hovertext: own.map(point => tooltip(point[4], point[5])),
        marker: { color: ink(hueOf(number)), size: 11, symbol: own.map(point => (point[3] ? "circle" : "circle-open")) },
      };
    });
    const annotations = [points[chosen]].filter(Boolean).map(([ms, rate]) => ({ x: Math.log10(ms), y: rate, text: "chosen", ay: 30, ...callout() }));
    return draw(plot, traces, {
      showlegend: true, annotations, shapes: limit_ms ? [rule(upright(limit_ms), { dash: "dash" })] : [],
      xaxis: axis(`Latency (${limit_ms ? "p99" : "p50"}), ms`, { type: "log", dtick: "D2", tickformat: "~r" }),
      yaxis: axis(`${literal(unit)}/s`, { rangemode: "tozero" }),
    });
  },

  ranks(plot, { rows }) {
    const traces = ["compute", "communication", "waiting"].map((name, number) => ({
      type: "bar", name, x: column(rows, 0), y: column(rows, 2 + number), marker: { color: ink(hueOf(number)) },
      hoverinfo: "text", hovertext: rows.map(row => tooltip(`rank ${row[0]} ${row[1]}`, `${name}: ${row[2 + number].toFixed(3)} ms`)),
    }));
    return draw(plot, traces, {
      barmode: "stack", bargap: rows.length > 64 ? 0 : 0.2,
      xaxis: axis("Rank", { tickformat: ",d", dtick: rows.length < 17 ? 1 : undefined }), yaxis: axis("ms"),
    });
  },

  scaling(plot, { points }) {
    const x = column(points, 0);
    const ideal = { x, y: x.map(ranks => ranks / x[0]), name: "ideal", mode: "lines", hoverinfo: "skip", line: { color: colour("muted"), dash: "dash" } };
    const measured = {
      x, y: column(points, 1), name: "measured", mode: "lines+markers", line: { color: ink("c0") }, marker: { size: 9 },
      hoverinfo: "text", hovertext: points.map(point => tooltip(`${point[0]} rank(s)`, point[2])),
    };
    return draw(plot, [ideal, measured], { xaxis: axis("Ranks", { tickvals: x }), yaxis: axis("Speedup", { rangemode: "tozero" }) });
  },

  collectives(plot, { points }) {
    const traces = [...new Set(column(points, 0))].map((name, number) => {
      const own = points.filter(point => point[0] === name);
      return {
        x: column(own, 1), y: column(own, 2), name: literal(name), mode: "lines+markers", line: { color: ink(hueOf(number)) },
        hovertemplate: "%{x:.3s}B: %{y:.3s}B/s",
      };
    });
    return draw(plot, traces, {
      xaxis: axis("Size", { type: "log", dtick: 1, tickformat: "~s", ticksuffix: "B" }),
      yaxis: axis("Bus bandwidth", { rangemode: "tozero", tickformat: "~s", ticksuffix: "B/s" }),
    });
  },

  samples(plot, { processes, step_ms, ci95_ms }) {
    let before = 0;
    const traces = processes.map((y, number) => ({
      y, x0: (before += y.length) - y.length + 1, dx: 1, name: `process ${number + 1}`,
      mode: y.length > 500 ? "lines" : "markers", hovertemplate: "%{y:,.3f} ms",
      marker: { color: ink(hueOf(number)), size: 6 }, line: { color: ink(hueOf(number)), width: 1 },
    }));
    const band = ci95_ms && {
      type: "rect", ...level(ci95_ms[0]), y1: ci95_ms[1],
      layer: "below", fillcolor: colour("muted", 0.1), line: { width: 0 },
    };
    return draw(plot, traces, {
      height: 280, shapes: [band, rule(level(step_ms), { color: colour("text") })].filter(Boolean),
      xaxis: axis("Measured step", { tickformat: ",d", dtick: before < 12 ? 1 : undefined }), yaxis: axis("ms"),
    });
  },

  trend(plot, { lines, lapses, levels, changes, commits }) {
    const traces = lines.map((line, number) => ({
      x: line.dates, y: line.ms, name: literal(line.name) + (number ? "" : " (this one)"), showlegend: lines.length > 1, mode: "lines+markers",
      line: { color: ink(hueOf(number), 0.35), width: 1 }, marker: { color: ink(hueOf(number)), size: line.ms.length > 60 ? 4 : 7 },
      hovertext: line.details.map(detail => tooltip(detail)), hovertemplate: `%{x${commits ? "" : "|%Y-%m-%d %H:%M"}}: %{y:,.3f} ms<br>%{hovertext}<extra></extra>`,
    }));
    const crosses = {
      x: column(lapses, 0), y: lapses.map(() => 0.04), yaxis: "y2", mode: "markers", showlegend: false,
      marker: { symbol: "x", color: colour("bad"), size: 8 }, hoverinfo: "text", hovertext: lapses.map(lapse => tooltip(...lapse)),
    };
    // In a shape or an annotation, plotly would read a hash that has only digits as a position.
    const at = x => commits ? commits.indexOf(x) : x;
    const medians = levels.map(([first, last, y]) => rule({ x0: at(first), x1: at(last), y0: y, y1: y }, { color: colour("text"), width: 2 }));
    return draw(plot, [...traces, crosses], {
      margin: { l: 10, r: 24, t: 26, b: 10 },
      shapes: [...medians, ...changes.map(change => rule(upright(at(change.date)), { color: colour(change.colour), dash: "dash" }))],
      annotations: changes.map(change => ({
        x: at(change.date), y: 1, yref: "paper", yanchor: "bottom", showarrow: false, font: { color: colour(change.colour) },
        text: literal(change.text), hovertext: tooltip(...change.detail.split("; ")),
      })),
      xaxis: commits ? axis("Commit", { type: "category", categoryorder: "array", categoryarray: commits }) : axis("UTC", { type: "date" }),
      yaxis: axis("ms"),
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    });
  },
};
