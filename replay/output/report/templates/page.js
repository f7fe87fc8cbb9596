for (const chart of document.querySelectorAll(".chart")) {
  // With ast, Vega interprets expressions instead of compiling them, so the page needs no eval.
  await vegaEmbed(chart, JSON.parse(chart.textContent), { renderer: "svg", actions: false, ast: true, tooltip: false });
}

// Touch input is imprecise, so show the tooltip of the nearest point.
const tooltip = document.getElementById("tooltip");
function showTooltip({ target, clientX, clientY, pageY }) {
  const getDistance = (point) => {
    const { left, right, top, bottom } = point.getBoundingClientRect();
    return Math.hypot(Math.max(left - clientX, clientX - right, 0), Math.max(top - clientY, clientY - bottom, 0));
  };
  const points = [...(target.closest(".chart")?.querySelectorAll(".role-mark > [aria-label]") ?? [])];
  const [nearest] = points.map((point) => [getDistance(point), point]).sort(([a], [b]) => a - b);
  tooltip.hidden = !nearest || nearest[0] > 40;
  if (tooltip.hidden) return;
  tooltip.textContent = nearest[1].getAttribute("aria-label");
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.max(4, Math.min(clientX - tooltip.offsetWidth / 2, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${pageY - tooltip.offsetHeight - 16}px`;
}
addEventListener("pointerdown", showTooltip);
addEventListener("pointermove", showTooltip);
document.body.classList.add("rendered");
