// Polls status.json and fills in the page. Text from the run only ever becomes a text node.

import { makeCharts } from "./charts.js";
import * as format from "./format.js";
import { milestones } from "./marks.js";
import * as rows from "./rows.js";
import { tiles } from "./tiles.js";

const PERIOD_MS = 1000;
const STATIC_PERIOD_MS = 60000;
const SHOWN_ROWS = 100;
const PATIENCE_MS = 10000;
const UNREACHED = "Reaching the run… If its bootstrap is down, this page fills in once that is back.";
const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
let charts = null;
let shown = null;
let latest = null;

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

// A list stands still while something in it is selected, so that it can be read and copied.
function fill(id, items, section) {
  const list = byId(id);
  const selection = getSelection();
  if (section) byId(section).hidden = !items.length;
  if (selection.isCollapsed || !list.contains(selection.anchorNode)) list.replaceChildren(...items);
}

function census({ reached, peers, direct_share }) {
  if (!reached) return "as last seen; no bootstrap or voter answers";
  const holding = (role) => peers.filter((peer) => peer.role === role && peer.state !== "silent").length;
  const direct = direct_share == null ? "" : `; ${format.percent(direct_share)} of downloads bypass the bootstraps`;
  return `${format.count(holding("trainer"), "trainer")}, ${format.count(holding("inference"), "inference peer")}${direct}`;
}

// The search narrows both tables.
function isSought({ name, id }) {
  const sought = byId("search").value.trim().toLowerCase();
  return name.toLowerCase().includes(sought) || id.toLowerCase().endsWith(sought);
}

function fillContributors(status) {
  const { contributors } = status;
  const found = [...contributors.entries()].filter(([, row]) => isSought(row));
  const part = found.length > SHOWN_ROWS ? `; the first ${SHOWN_ROWS} are shown` : "";
  byId("everyone").textContent = `${format.count(contributors.length, "trainer")} in all${part}`;
  byId("credit").hidden = !contributors.length;
  fill("contributors", found.slice(0, SHOWN_ROWS).map(rows.contributor));
  const rank = contributors.findIndex((row) => rows.anchorOf(row) === location.hash);
  const unknown = location.hash.length === 9 ? ["This volunteer's first contribution has not been counted yet."] : [];
  fill("volunteer", rank < 0 ? unknown : rows.volunteer(rank, status), "volunteer");
}

function fillLists(status) {
  const { voters, verifiers, ended } = status;
  const voterIds = new Set(voters.map((voter) => voter.id));
  const majority = (members) => Math.floor(members.length / 2) + 1;
  fill("completions", status.completions.map(rows.completion), "reading");
  fill("milestones", milestones(status).map(rows.milestone), "history");
  fillContributors(status);
  byId("census").textContent = census(status);
  fill("peers", status.peers.filter(isSought).slice(0, SHOWN_ROWS).map((peer) => rows.peer(peer, voterIds)), "members");
  const able = voters.filter((voter) => voter.up && !voter.trouble).length;
  byId("quorum").textContent = `${able} of ${voters.length} voting; a round needs ${majority(voters)}`;
  fill("voters", voters.map((voter) => rows.voter(voter, ended)), "voting");
  const up = status.reached ? `${verifiers.filter((verifier) => verifier.up).length} of ${verifiers.length} up; ` : "";
  byId("majority").textContent = `${up}a seal needs ${majority(verifiers)}`;
  fill("verifiers", verifiers.map((verifier) => rows.verifier(verifier, ended)), "verifying");
  fill("left-out", status.left_out.slice(-8).map(rows.leftOut), "screening");
}

function show(status) {
  const state = status.ended ? "Ended at round" : status.paused ? "Paused at round" : "Round";
  const { title, description, how_to_join } = status.about;
  document.title = `${state} ${status.round} · ${title || "pulse-swarm"}`;
  byId("title").textContent = title || status.model;
  announce("description", "typed", description);
  announce("how-to-join", "typed", how_to_join);
  byId("joining").hidden = !how_to_join || status.ended;
  byId("run").textContent = [
    title && status.model,
    `run ${status.run}`,
    format.count(status.parameters, "parameter"),
    `learning rate ${status.lr.toExponential()}`,
    status.written && `as of ${new Date(1000 * status.written).toLocaleString()}`,
  ].filter(Boolean).join(" · ");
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
    text = await (await fetch("status.json", { cache: "no-cache", signal: AbortSignal.timeout(PATIENCE_MS) })).text();
    status = JSON.parse(text);
    announce("banner", ...(status ? banner(status) : ["info", UNREACHED]));
  } catch {
    const lost = "The dashboard's process does not answer, so these metrics are old. The run may still be going.";
    announce("banner", "bad", lost);
  }
  main.classList.toggle("stale", !status);
  setTimeout(poll, (status ?? latest)?.written ? STATIC_PERIOD_MS : PERIOD_MS);
  if (status && text !== shown) {
    [shown, latest] = [text, status];
    fillLists(status);
    show(status);
  }
}

// Lists that stood still catch up once the selection is let go.
document.addEventListener("selectionchange", () => getSelection().isCollapsed && (shown = null));
byId("search").addEventListener("input", () => fillLists(latest));
addEventListener("hashchange", () => {
  if (latest) fillContributors(latest);
  scrollTo(0, 0);
});
poll();
