// Sorting and filtering. Numbers sort from the largest and text from A. A third click restores the order.

const byWords = new Intl.Collator("en", { numeric: true }).compare;
// "ok" must not find "broken", nor "bs=1" find "bs=128".
const WHOLE_WORD = /^(ok|oom|same|eval|train|fp16|bf16|\w+=\d+)$/;

function makeInteractive(grid) {
  const body = grid.querySelector("tbody");
  const rows = [...body.rows], scroller = grid.querySelector(".scroll");
  const headers = [...grid.querySelectorAll("thead th")];

  // The tab keeps each table's filter and order through a reload, and while another view is open.
  const key = `benchsuite ${location.pathname} ${grid.closest("#view")?.querySelector("h1").dataset.title} ${scroller.ariaLabel}`;
  const kept = JSON.parse(withStorage(() => sessionStorage.getItem(key)) ?? "{}");
  const keep = change => withStorage(() => sessionStorage.setItem(key, JSON.stringify(Object.assign(kept, change))));

  // The browser must not scroll a focused cell under the pinned row or the pinned column.
  scroller.addEventListener("focusin", ({ target }) => {
    const cell = target.closest("th, td");
    if (!cell) return;
    scroller.style.setProperty("--pinned-height", `${cell.closest("thead") ? 0 : headers[0].offsetHeight}px`);
    scroller.style.setProperty("--pinned-width", `${cell.cellIndex ? headers[0].offsetWidth : 0}px`);
    if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
  });

  function nextOrder(header) {
    const orders = header.classList.contains("n") ? ["descending", "ascending"] : ["ascending", "descending"];
    return orders[orders.indexOf(header.ariaSort) + 1];
  }

  function sort(header, order) {
    const numeric = header.classList.contains("n");
    keep({ column: header.textContent, order });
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

  for (const header of headers) header.querySelector("button")?.addEventListener("click", () => sort(header, nextOrder(header)));
  const sorted = headers.find(header => header.textContent === kept.column);
  if (sorted) sort(sorted, kept.order);

  const input = grid.querySelector("input");
  if (!input) return;
  // Measured values are not searched, or "resnet 50" would match every time that holds those digits.
  const searched = cell => !cell.matches(".n") || ["Batch", "Rank"].includes(headers[cell.cellIndex].textContent);
  const textOf = row => [row.dataset.words ?? "", ...[...row.cells].filter(searched).map(cell => cell.textContent)].join(" ");
  const texts = rows.map(row => ` ${textOf(row).toLowerCase().replace(/[\s|]+/g, " ")} `);
  function filter() {
    const wanted = input.value.toLowerCase().split(/\s+/).map(word => word.replace(/:$/, ""));
    const parts = wanted.map(word => (WHOLE_WORD.test(word) ? ` ${word} ` : word));
    rows.forEach((row, at) => (row.hidden = !parts.every(part => texts[at].includes(part))));
    grid.querySelector("output").textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} rows`;
    scroller.scrollTop = 0;
  }
  // A row with exactly this name comes before one whose name only contains it.
  function open() {
    const typed = input.value.trim().replace(/:$/, "").replace(/\s+/g, " ").toLowerCase();
    const namesOf = row => [...(row.dataset.words ?? "").split("|"), row.querySelector("a, .find").textContent].map(name => name.toLowerCase());
    const shown = [...body.rows].filter(row => !row.hidden && row.querySelector("a, .find"));
    const having = test => shown.find(row => namesOf(row).some(test));
    (having(name => name === typed) ?? having(name => name.startsWith(`${typed} `)) ?? shown[0])?.querySelector("a, .find").click();
  }
  input.value = kept.filter ?? "";
  input.addEventListener("input", filter);
  input.addEventListener("input", () => keep({ filter: input.value }));
  input.addEventListener("keydown", ({ key }) => key === "Enter" && open());
  filter();
}
