// Sorting and filtering. Numbers sort from the largest and text from A. A third click restores the order.

const byWords = new Intl.Collator("en", { numeric: true }).compare;

function makeInteractive(grid) {
  const body = grid.querySelector("tbody");
  const rows = [...body.rows];
  const headers = [...grid.querySelectorAll("thead th")];

  function sort(header) {
    const numeric = header.classList.contains("n");
    const orders = numeric ? ["descending", "ascending"] : ["ascending", "descending"];
    const order = orders[orders.indexOf(header.ariaSort) + 1];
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
  const searched = cell => !cell.matches(".n") || headers[cell.cellIndex].textContent === "Batch";
  const textOf = row => [grid.dataset.alike, ...[...row.cells].filter(searched).map(cell => cell.textContent)].join(" ");
  const texts = rows.map(row => textOf(row).toLowerCase());
  function filter() {
    const wanted = input.value.toLowerCase().split(/\s+/);
    rows.forEach((row, at) => (row.hidden = !wanted.every(word => texts[at].includes(word))));
    grid.querySelector("output").textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} rows`;
  }
  input.addEventListener("input", filter);
  input.addEventListener("keydown", ({ key }) => key === "Enter" && body.querySelector("tr:not([hidden]) :is(a, .find)")?.click());
  filter();
}
