// The figures that the page leads with.

import * as format from "./format.js";
import { element } from "./rows.js";

function tile(id, title, value, note) {
  const parts = [element("span", "note", title), element("strong", "", value), element("span", "note", note)];
  return Object.assign(element("div", "tile", ...parts), { id: `tile-${id}` });
}

function trend(id, title, ends, absent) {
  if (!ends) return tile(id, title, "–", absent);
  const since = ends.first_round < ends.last_round ? `, from ${format.score(ends.first)} at round ${ends.first_round}` : "";
  return tile(id, title, format.score(ends.last), `at round ${ends.last_round}${since}`);
}

function against(id, title, ours, theirs) {
  return tile(id, title, format.saving(ours, theirs), `${format.bytes(ours)}, not ${format.bytes(theirs)}`);
}

export function tiles({ round, sealed_round, rounds, totals, trends, crowd, lr }) {
  const spent = rounds.findLast((row) => row.phase_seconds)?.phase_seconds;
  const length = spent && format.sum(Object.values(spent));
  const trainers = crowd?.trainers ?? rounds.findLast((row) => row.contributions)?.contributions ?? 0;
  return [
    trend("accuracy", "Held-out accuracy", trends.accuracy, "no round has been scored yet"),
    tile("crowd", "Crowd", String(Number(trainers.toFixed(1))), `trainers, at rate ${(crowd?.lr ?? lr).toExponential(1)}`),
    crowd
      ? tile("gain", "Against one trainer", `${crowd.gain.toFixed(1)}× as fast`, "in rounds; estimated by our benchmark")
      : tile("gain", "Against one trainer", "–", "this run's rate does not follow its crowd"),
    tile("round", "Round", String(round), `sealed up to ${sealed_round}`),
    trend("reward", "Reward", trends.reward, "no trainer has reported"),
    tile("time", "Round time", format.seconds(length), length ? `${format.percent(spent.steps / length)} in steps` : ""),
    against("contributions", "Contributions vs DiLoCo", totals.contribution_bytes, totals.diloco_bytes),
    against("patches", "Patches vs full weights", totals.patch_bytes, totals.full_weight_bytes),
  ];
}
