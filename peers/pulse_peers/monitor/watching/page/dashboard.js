// Polls status.json and fills in the page. Text from the run only ever becomes a text node.

import { makeCharts } from "./charts.js";
import * as format from "./format.js";
import * as rows from "./rows.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 10000;
const UNREACHED = "Reaching the run… If its bootstrap is down, this page fills in once that is back.";
const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
const { element } = rows;
let charts = null;
let shown = null;

function announce(id, kind, text) {
  const banner = byId(id);
  banner.hidden = !text;
  banner.className = kind;
  if (banner.textContent !== text) banner.textContent = text;
}

function banner(status) {
  if (status.ended) return ["info", `The run has ended at round ${status.round}.`];
  if (status.paused) return ["bad", `Paused: ${status.paused}. The run resumes by itself once that is put right.`];
  return ["warn", status.waiting ? `Waiting: ${status.waiting}.` : ""];
}

function warning({ no_signal, contributors, crowd }) {
  const marked = contributors.filter((row) => row.marks.length && row.present).length;
  const guard = crowd?.warning && `Overshoot: ${crowd.warning}.`;
  const lines = [no_signal, guard, marked && `The list of contributors has a mark on ${format.count(marked, "trainer")}.`];
  return lines.filter(Boolean).join("\n");
}

function tiles({ round, sealed_round, rounds, totals, trends, direct_share, crowd, lr }) {
  const tile = (title, value, note) =>
    element("div", "tile", element("span", "note", title), element("strong", "", value), element("span", "note", note));
  const trend = (title, ends, absent) => {
    if (!ends) return tile(title, "–", absent);
    const since = ends.first_round < ends.last_round ? `, from ${format.score(ends.first)} at round ${ends.first_round}` : "";
    return tile(title, format.score(ends.last), `at round ${ends.last_round}${since}`);
  };
  const against = (title, ours, theirs, name) =>
    tile(`${title} vs ${name}`, format.saving(ours, theirs), `${format.bytes(ours)}, not ${format.bytes(theirs)}`);
  const spent = rounds.findLast((row) => row.phase_seconds)?.phase_seconds;
  const length = spent && format.sum(Object.values(spent));
  return [
    tile("Round", String(round), `sealed up to ${sealed_round}`),
    crowd
      ? tile("Crowd", String(Number(crowd.trainers.toFixed(1))), `steps at rate ${crowd.lr.toExponential(1)}`)
      : tile("Rate", lr.toExponential(1), "fixed, whatever the crowd"),
    trend("Reward", trends.reward, "no trainer has reported"),
    trend("Held-out accuracy", trends.accuracy, "needs serve --evaluate-every"),
    tile("Round time", format.seconds(length), length ? `${format.percent(spent.steps / length)} in steps` : ""),
    against("Contributions", totals.contribution_bytes, totals.diloco_bytes, "DiLoCo"),
    against("Patches", totals.patch_bytes, totals.full_weight_bytes, "full weights"),
    tile("Direct links", format.percent(direct_share), "of downloads bypass the bootstraps"),
  ];
}

// A list stands still while something in it is selected, so that it can be read and copied.
function fill(id, items, section) {
  const list = byId(id);
  const selection = getSelection();
  if (section) byId(section).hidden = !items.length;
  if (selection.isCollapsed || !list.contains(selection.anchorNode)) list.replaceChildren(...items);
}

function census({ reached, peers }) {
  if (!reached) return "as last seen; no bootstrap or voter answers";
  const holding = (role) => peers.filter((peer) => peer.role === role && peer.state !== "silent").length;
  return `${format.count(holding("trainer"), "trainer")}, ${format.count(holding("inference"), "inference peer")}`;
}

function fillLists(status) {
  const { voters, verifiers, contributors, ended } = status;
  const voterIds = new Set(voters.map((voter) => voter.id));
  const majority = (members) => Math.floor(members.length / 2) + 1;
  fill("completions", status.completions.map(rows.completion), "reading");
  byId("everyone").textContent = `${format.count(contributors.length, "trainer")} in all`;
  fill("contributors", contributors.map(rows.contributor), "credit");
  byId("census").textContent = census(status);
  fill("peers", status.peers.map((peer) => rows.peer(peer, voterIds)), "members");
  const able = voters.filter((voter) => voter.up && !voter.trouble).length;
  byId("quorum").textContent = `${able} of ${voters.length} voting; a round needs ${majority(voters)}`;
  fill("voters", voters.map((voter) => rows.voter(voter, ended)));
  const up = status.reached ? `${verifiers.filter((verifier) => verifier.up).length} of ${verifiers.length} up; ` : "";
  byId("majority").textContent = `${up}a seal needs ${majority(verifiers)}`;
  fill("verifiers", verifiers.map((verifier) => rows.verifier(verifier, ended)), "verifying");
  fill("left-out", status.left_out.slice(-8).map(rows.leftOut), "screening");
}

function show(status) {
  const state = status.ended ? "Ended at round" : status.paused ? "Paused at round" : "Round";
  document.title = `${state} ${status.round} · pulse-swarm`;
  byId("model").textContent = status.model;
  byId("run").textContent = [
    `run ${status.run}`,
    format.count(status.parameters, "parameter"),
    `learning rate ${status.lr.toExponential()}`,
  ].join(" · ");
  announce("warning", "warn", warning(status));
  byId("tiles").replaceChildren(...tiles(status));
  main.hidden = false; // before the charts, which take their width from the page
  charts ??= makeCharts();
  for (const chart of charts) chart.draw(status);
}

async function poll() {
  let text;
  let status = null;
  try {
    text = await (await fetch("status.json", { signal: AbortSignal.timeout(PATIENCE_MS) })).text();
    status = JSON.parse(text);
    announce("banner", ...(status ? banner(status) : ["info", UNREACHED]));
  } catch {
    const lost = "The dashboard's process does not answer, so these metrics are old. The run may still be going.";
    announce("banner", "bad", lost);
  }
  main.classList.toggle("stale", !status);
  setTimeout(poll, PERIOD_MS);
  if (status && text !== shown) {
    shown = text;
    fillLists(status);
    show(status);
  }
}

// Lists that stood still catch up once the selection is let go.
document.addEventListener("selectionchange", () => getSelection().isCollapsed && (shown = null));
poll();
