// Polls status.json and fills in the page. Text from the run only ever becomes a text node.

import { PHASES, makeCharts } from "./charts.js";
import * as format from "./format.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 10000;
const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
let charts = null;
let shown = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function showBanner(kind, text) {
  const banner = byId("banner");
  banner.hidden = !text;
  banner.className = kind;
  if (banner.textContent !== text) banner.textContent = text;
}

function banner(status) {
  if (status.paused) return ["bad", `Paused: ${status.paused}. The run resumes by itself once that is put right.`];
  if (status.ended) return ["info", `The run has ended at round ${status.round}.`];
  return ["warn", status.waiting ? `Waiting: ${status.waiting}.` : ""];
}

function tiles({ round, sealed_round, rounds, totals }) {
  const tile = (title, figure, note) =>
    element("div", "tile", element("span", "note", title), element("strong", "", figure), element("span", "note", note));
  const trend = (title, key, absent) => {
    const known = rounds.filter((row) => row[key] != null);
    const [first, last] = [known[0], known.at(-1)];
    const since = first && (first === last ? "at" : `from ${format.score(first[key])} at`);
    return tile(title, format.score(last?.[key]), first ? `${since} round ${first.round}` : absent);
  };
  const against = (title, ours, theirs, name) =>
    tile(`${title} vs ${name}`, format.saving(ours, theirs), `${format.bytes(ours)}, not ${format.bytes(theirs)}`);
  const spent = rounds.findLast((row) => row.phase_seconds)?.phase_seconds;
  const length = spent && format.sum(Object.values(spent));
  return [
    tile("Round", String(round), `sealed up to ${sealed_round}`),
    trend("Reward", "reward", "no trainer has reported"),
    trend("Held-out accuracy", "accuracy", "needs serve --evaluate-every"),
    tile("Round time", format.seconds(length), length ? `${format.percent(spent.steps / length)} in steps` : ""),
    against("Contributions", totals.contribution_bytes, totals.diloco_bytes, "DiLoCo"),
    against("Patches", totals.patch_bytes, totals.full_weight_bytes, "full weights"),
  ];
}

function shortId(id) {
  return Object.assign(element("code", "", id.slice(-8)), { title: id });
}

function timeBar(spent) {
  const bar = element("span", "bar");
  const length = format.sum(Object.values(spent));
  for (const [phase, colour] of Object.entries(PHASES)) {
    const part = bar.appendChild(element("span", ""));
    Object.assign(part.style, { width: `${(100 * spent[phase]) / length}%`, background: `var(--${colour})` });
    part.title = `${phase}: ${format.seconds(spent[phase])}`;
  }
  return [bar, `${format.seconds(spent.steps)} in steps`];
}

function peerRow(peer, voters) {
  const cell = (className, ...children) => element("td", className, ...children);
  const verdict = { true: element("span", "good", " sealed"), false: element("span", "bad", " differs") };
  return element(
    "tr",
    "",
    cell("", element("bdi", "", peer.name)),
    cell("", shortId(peer.id)),
    cell("", peer.role + (voters.has(peer.id) ? ", voter" : "")),
    cell(peer.state === "ready" ? "" : "warn", peer.state),
    cell(peer.lag > 1 ? "figure warn" : "figure", String(peer.lag)),
    cell("", { true: "yes", false: "no" }[peer.reachable] ?? "–"),
    cell("figure", peer.role === "trainer" ? String(peer.contributions) : ""),
    cell("", ...(peer.phase_seconds ? timeBar(peer.phase_seconds) : [])),
    cell("", element("code", "", peer.digest?.slice(0, 8) ?? ""), verdict[peer.digest_sealed] ?? ""),
  );
}

function voterItem(voter) {
  const [kind, health] = !voter.up
    ? ["bad", voter.trouble ?? "does not answer"]
    : voter.trouble
      ? ["bad", `does not vote: ${voter.trouble}`]
      : ["good", `up, at round ${voter.round}`];
  const name = voter.name ? [element("bdi", "", voter.name)] : [];
  return element("li", "", ...name, shortId(voter.id), element("span", kind, health));
}

function show(status) {
  document.title = `${status.paused ? "Paused at round" : "Round"} ${status.round} · pulse-swarm`;
  byId("model").textContent = status.model;
  byId("run").textContent = [
    `run ${status.run.slice(0, 12)}`,
    format.count(status.parameters, "parameter"),
    `learning rate ${status.lr.toExponential()}`,
  ].join(" · ");
  byId("tiles").replaceChildren(...tiles(status));

  const voters = new Set(status.voters.map((voter) => voter.id));
  const holding = (role) => status.peers.filter((peer) => peer.role === role).length;
  byId("census").textContent =
    `${format.count(holding("trainer"), "trainer")}, ${format.count(holding("inference"), "inference peer")}`;
  byId("peers").replaceChildren(...status.peers.map((peer) => peerRow(peer, voters)));
  const able = status.voters.filter((voter) => voter.up && !voter.trouble).length;
  byId("quorum").textContent = `${able} of ${voters.size} voting; a round needs ${Math.floor(voters.size / 2) + 1}`;
  byId("voters").replaceChildren(...status.voters.map(voterItem));

  byId("screening").hidden = !status.left_out.length;
  byId("left-out").replaceChildren(
    ...status.left_out.slice(-8).map((entry) =>
      element(
        "li",
        "",
        element("span", "", `round ${entry.round}`),
        shortId(entry.id),
        element("span", "", entry.reason),
        element("span", "note", `reported by ${format.count(entry.reported_by.length, "peer")}`),
      ),
    ),
  );

  main.hidden = false; // before the charts, which take their width from the page
  charts ??= makeCharts();
  for (const chart of charts) chart.draw(status);
}

async function poll() {
  let text;
  try {
    text = await (await fetch("status.json", { signal: AbortSignal.timeout(PATIENCE_MS) })).text();
    const status = JSON.parse(text);
    showBanner(...(status ? banner(status) : ["info", "Reaching the run…"]));
    main.classList.toggle("stale", !status);
    if (!status) text = shown;
  } catch {
    showBanner("bad", "The dashboard's process does not answer, so these figures are old. The run may still be going.");
    main.classList.add("stale");
    text = shown;
  }
  setTimeout(poll, PERIOD_MS);
  if (text !== shown) show(JSON.parse((shown = text)));
}

poll();
