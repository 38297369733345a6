// Keeps the list of pictures to leave out in step with the ticks on the review page.
const boxes = [...document.querySelectorAll(".choice input")];
const list = document.getElementById("list");
const earlier = JSON.parse(list.dataset.earlier);

function update() {
  const ticked = boxes.filter((box) => box.checked);
  const paths = [...new Set([...earlier, ...ticked.map((box) => box.value)])];
  // A line break in a name is written as "?", which is how the list's reader matches it.
  list.value = paths.map((path) => path.replace(/[\r\n]/g, "?") + "\n").join("");
  document.getElementById("count").textContent = `${paths.length} to leave out`;
  document.getElementById("warning").hidden = !ticked.some((box) => box.dataset.split === "test");
  document.getElementById("save").href =
    "data:text/plain;charset=utf-8," + encodeURIComponent(list.value);
}

document.addEventListener("change", ({ target }) => {
  // A picture may be both a label error and a near duplicate.
  for (const box of boxes) if (box.value === target.value) box.checked = target.checked;
  update();
});
// The browser restores the ticks after a reload, and has done so by then.
window.addEventListener("pageshow", update);
