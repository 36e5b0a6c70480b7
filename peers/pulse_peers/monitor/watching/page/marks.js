// The rounds that stand out: the best, those that are kept, and the owner's changes.

export const MARK_COLOURS = { best: "green", rollback: "red", task: "purple", rate: "faint" };

export function milestones({ events, best }) {
  const top = best ? [{ round: best.round, kind: "best", text: `held-out accuracy ${best.accuracy.toFixed(2)}` }] : [];
  return [...top, ...events].toSorted((a, b) => b.round - a.round);
}

// A dotted line for each milestone, and a tick on the axis for each kept round.
export function drawMarks(plot, status, colour) {
  const { ctx, bbox } = plot;
  const stroke = (round, name, height, dash) => {
    const x = Math.round(plot.valToPos(round, "x", true)) + 0.5 * (ctx.lineWidth % 2);
    if (x > bbox.left + bbox.width) return;
    ctx.strokeStyle = colour(name)();
    ctx.setLineDash(dash);
    ctx.beginPath();
    ctx.moveTo(x, bbox.top + bbox.height);
    ctx.lineTo(x, bbox.top + bbox.height - height);
    ctx.stroke();
  };
  ctx.save();
  ctx.lineWidth = Math.round(devicePixelRatio);
  for (const { round } of status.kept) stroke(round, "text", 7 * devicePixelRatio, []);
  for (const { round, kind } of milestones(status)) stroke(round, MARK_COLOURS[kind], bbox.height, [4, 3]);
  ctx.restore();
}
