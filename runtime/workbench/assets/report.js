// Sorting and filtering. The tables are complete without it.
for (const section of document.querySelectorAll(".mnnjax section[data-key]:not([data-ready])")) {
  section.dataset.ready = "";
  const body = section.querySelector("tbody");
  const rows = [...body.rows];
  const count = section.querySelector(".count");
  const total = count.textContent;

  section.querySelector("input")?.addEventListener("input", ({ target }) => {
    const wanted = target.value.toLowerCase();
    for (const row of rows) row.hidden = !row.textContent.toLowerCase().includes(wanted);
    count.textContent = wanted ? `${rows.filter((row) => !row.hidden).length} of ${total}` : total;
  });

  const headers = [...section.querySelectorAll("th")];
  const collator = new Intl.Collator(undefined, { numeric: true });
  headers.forEach((header, column) => header.addEventListener("click", () => {
    const numeric = header.classList.contains("number");
    const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
    const value = (row) => Number((row.cells[column].dataset.value ?? "-inf").replace("inf", "1e308"));
    const text = (row) => row.cells[column].textContent;
    const order = (a, b) => (numeric ? value(a) - value(b) : collator.compare(text(a), text(b)));
    for (const other of headers) other.ariaSort = null;
    header.ariaSort = descending ? "descending" : "ascending";
    body.replaceChildren(...[...rows].sort((a, b) => (descending ? order(b, a) : order(a, b))));
  }));

  // Start at the row that matters: an alert, or a program's first line that comes from an op.
  const start = section.dataset.key === "lines" ? rows.find((row) => row.cells[0].textContent) : body.querySelector(".alert");
  if (start) section.querySelector(".rows").scrollTop = start.offsetTop - 120;
}
