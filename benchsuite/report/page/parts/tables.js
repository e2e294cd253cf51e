// Sorting and filtering. Numbers sort from the largest and text from A. A third click restores the order.

const byWords = new Intl.Collator("en", { numeric: true }).compare;
// "ok" must not find "broken", nor "bs=1" find "bs=128".
const WHOLE_WORD = /^(ok|oom|same|eval|train|fp16|bf16|\w+=\d+)$/;

function makeInteractive(grid) {
  const body = grid.querySelector("tbody");
  const rows = [...body.rows], scroller = grid.querySelector(".scroll");
  const headers = [...grid.querySelectorAll("thead th")];

  function sort(header) {
    const numeric = header.classList.contains("n");
    const orders = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
    const order = orders[orders.indexOf(header.ariaSort) + 1];
    scroller.scrollTop = 0;
    for (const other of headers) other.removeAttribute("aria-sort");
    if (!order) return body.append(...rows);
    header.ariaSort = order;
    const keyOf = ({ dataset, textContent }) => (numeric ? dataset.key : textContent === "-" ? undefined : textContent);
    const keyed = rows.map(row => [keyOf(row.cells[header.cellIndex]), row]);
    const sign = order === "ascending" ? 1 : -1;
    const known = keyed.filter(([key]) => key !== undefined);
    known.sort(([one], [other]) => sign * (numeric ? one - other : byWords(one, other)));
    // Missing values come last in both orders.
    body.append(...[...known, ...keyed.filter(([key]) => key === undefined)].map(([, row]) => row));
  }

  for (const header of headers) header.querySelector("button")?.addEventListener("click", () => sort(header));

  const input = grid.querySelector("input");
  if (!input) return;
  // Measured values are not searched, or "resnet 50" would match every time that holds those digits.
  const searched = cell => !cell.matches(".n") || ["Batch", "Rank"].includes(headers[cell.cellIndex].textContent);
  const textOf = row => [row.dataset.words ?? "", ...[...row.cells].filter(searched).map(cell => cell.textContent)].join(" ");
  const texts = rows.map(row => ` ${textOf(row).toLowerCase().replace(/\s+/g, " ")} `);
  function filter() {
    const wanted = input.value.toLowerCase().split(/\s+/).map(word => word.replace(/:$/, ""));
    const parts = wanted.map(word => (WHOLE_WORD.test(word) ? ` ${word} ` : word));
    rows.forEach((row, at) => (row.hidden = !parts.every(part => texts[at].includes(part))));
    grid.querySelector("output").textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} rows`;
    scroller.scrollTop = 0;
  }
  // The history keeps each filter through a reload, and while another view is open.
  input.value = history.state?.[input.ariaLabel] ?? "";
  input.addEventListener("input", filter);
  input.addEventListener("input", () => history.replaceState({ ...history.state, [input.ariaLabel]: input.value }, ""));
  input.addEventListener("keydown", ({ key }) => key === "Enter" && body.querySelector("tr:not([hidden]) :is(a, .find)")?.click());
  filter();
}
