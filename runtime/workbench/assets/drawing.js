// Zooming, dragging, search and details. Without it the drawing scrolls, and tooltips hold the details.
for (const viewer of document.querySelectorAll(".mnnjax .viewer:not([data-ready])")) {
  viewer.dataset.ready = "";
  const [canvas, svg, panel, search, count] = [".canvas", "svg", "aside", "input", ".count"].map((part) => viewer.querySelector(part));
  const nodes = [...svg.querySelectorAll(".node")];
  const { width, height } = svg.viewBox.baseVal;
  const details = (node) => node.querySelector("title").textContent;
  const middle = (element) => {
    const box = element.getBoundingClientRect();
    return [box.x + box.width / 2, box.y + box.height / 2];
  };
  let scale = 1, matches = [], current = 0, dragged = 0;

  // The point of the drawing that is at (x, y) on the screen stays there.
  const zoom = (wanted, [x, y] = middle(canvas)) => {
    const before = svg.getBoundingClientRect();
    const factor = Math.min(Math.max(wanted, 0.001), 3) / scale;
    scale *= factor;
    svg.style.width = `${width * scale}px`;
    const after = svg.getBoundingClientRect();
    canvas.scrollBy(after.x + (x - before.x) * factor - x, after.y + (y - before.y) * factor - y);
  };
  const reveal = (node) => {
    const [[x, y], [left, top]] = [middle(node), middle(canvas)];
    canvas.scrollBy(x - left, y - top);
  };
  const choose = (node) => {
    for (const old of svg.querySelectorAll(".chosen")) old.classList.remove("chosen");
    const before = canvas.clientWidth;
    panel.hidden = !node;
    canvas.scrollBy((before - canvas.clientWidth) / 2, 0);
    if (!node) return;
    panel.textContent = details(node);
    for (const part of [node, ...svg.querySelectorAll(`[data-ends~="${node.dataset.index}"]`)]) part.classList.add("chosen");
  };
  const showMatch = () => {
    count.textContent = !search.value ? "" : matches.length ? `${current + 1} of ${matches.length}; Enter for the next` : "no match";
    choose(matches[current]);
    if (!matches.length) return;
    zoom(Math.max(scale, 0.8));
    reveal(matches[current]);
  };

  search.addEventListener("input", () => {
    const wanted = search.value.toLowerCase();
    const named = (node) => details(node).toLowerCase().split("\n")[0] === wanted;
    matches = nodes.filter((node) => node.classList.toggle("match", !!wanted && details(node).toLowerCase().includes(wanted)));
    current = Math.max(matches.findIndex(named), 0);
    showMatch();
  });
  search.addEventListener("keydown", ({ key }) => {
    if (key !== "Enter" || !matches.length) return;
    current = (current + 1) % matches.length;
    showMatch();
  });
  viewer.querySelector("header").addEventListener("click", ({ target }) => {
    const fit = Math.min((canvas.clientWidth - 2) / width, (parseFloat(getComputedStyle(canvas).maxHeight) - 4) / height, 1);
    if (target.dataset.zoom) zoom({ in: scale * 1.5, out: scale / 1.5, fit }[target.dataset.zoom]);
  });
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(scale * Math.exp(-event.deltaY / 300), [event.clientX, event.clientY]);
  }, { passive: false });
  canvas.addEventListener("dblclick", (event) => zoom(Math.max(scale * 1.5, 1), [event.clientX, event.clientY]));
  canvas.addEventListener("pointerdown", () => (dragged = 0));
  svg.addEventListener("pointermove", ({ buttons, movementX, movementY, pointerType }) => {
    if (buttons !== 1 || pointerType === "touch") return;
    dragged += Math.abs(movementX) + Math.abs(movementY);
    canvas.scrollBy(-movementX, -movementY);
  });
  canvas.addEventListener("click", ({ target }) => dragged < 4 && choose(target.closest(".node")));

  // A notebook may attach the output after running this, so wait until it has a size.
  new ResizeObserver((_, observer) => {
    if (!canvas.clientWidth) return;
    observer.disconnect();
    reveal(nodes[0]);
  }).observe(canvas);
}
