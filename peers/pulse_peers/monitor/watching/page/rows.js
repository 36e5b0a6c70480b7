// The rows and items of the page's lists. Text from the run only ever becomes a text node.

import { PHASES } from "./charts.js";
import * as format from "./format.js";
import { MARK_COLOURS } from "./marks.js";

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const name = (text) => Object.assign(element("bdi", "", text), { title: text });

function peerId(id) {
  return Object.assign(element("code", "id", element("span", "", id.slice(0, -8)), id.slice(-8)), { title: id });
}

// A phone has no room for the table's head: it shows each cell's label, and drops the blank ones.
function cell(className, label, ...children) {
  const made = element("td", className, ...children);
  if (label) made.dataset.label = label;
  made.classList.toggle("blank", ["", "–"].includes(made.textContent) && className !== "name");
  return made;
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

export function peer(peer, voters) {
  const verdict = { true: element("span", "good", " sealed"), false: element("span", "bad", " differs") };
  return element(
    "tr",
    "",
    cell("name", "", name(peer.name)),
    cell("", "", peerId(peer.id)),
    cell("", "", peer.role + (voters.has(peer.id) ? ", voter" : "")),
    cell({ ready: "", silent: "bad" }[peer.state] ?? "warn", "", peer.state),
    cell(peer.lag > 1 ? "figure warn" : "figure", "lag", String(peer.lag)),
    cell("", "reachable", { true: "yes", false: "no" }[peer.reachable] ?? "–"),
    cell("figure", "links", format.whole(peer.links?.length)),
    cell("figure count", "", peer.role === "trainer" ? format.whole(peer.contributions) : ""),
    cell("", "", ...(peer.phase_seconds ? timeBar(peer.phase_seconds) : [])),
    cell("", "digest", element("code", "", peer.digest?.slice(0, 8) ?? ""), verdict[peer.digest_sealed] ?? ""),
  );
}

export const anchorOf = (row) => `#${row.id.slice(-8)}`;
const nameOf = (row) => (row.name ? name(row.name) : element("span", "note", "no name"));

export function contributor([rank, row]) {
  const link = Object.assign(element("a", "", nameOf(row)), { href: anchorOf(row) });
  return element(
    "tr",
    "",
    cell("figure rank", "", String(rank + 1)),
    cell("name", "", link),
    cell("figure count", "", format.whole(row.contributions)),
    cell("", "", peerId(row.id)),
    cell("figure", "steps", format.whole(row.steps)),
    cell("", "rounds", `${row.first_round} to ${row.last_round}`),
    cell(row.present ? "good" : "note", "", { true: "present", false: "gone" }[row.present] ?? "–"),
    cell(row.clipped ? "figure warn" : "figure blank-on-phone", "clipped", format.whole(row.clipped)),
    cell(row.left_out ? "figure warn" : "figure blank-on-phone", "left out", format.whole(row.left_out)),
    cell("figure", "agreement", format.signed(row.agreement)),
    cell("bad", "", row.marks.join(", ")),
  );
}

// One contributor's own part in the run.
export function volunteer(rank, { contributors, totals }) {
  const row = contributors[rank];
  const facts = [
    `${format.count(row.contributions, "contribution")}, ${format.percent(row.contributions / totals.contributions)} of all`,
    row.steps && format.count(row.steps, "step"),
    row.pieces && `${format.count(row.pieces, "piece")} of the outer step`,
    `rounds ${row.first_round} to ${row.last_round}`,
  ];
  const place = element("span", "note", `rank ${format.whole(rank + 1)} of ${format.whole(contributors.length)}`);
  return [element("h2", "", nameOf(row), place), element("p", "", facts.filter(Boolean).join(" · "))];
}

export function milestone({ round, kind, text }) {
  const label = element("strong", "", kind);
  label.style.color = `var(--${MARK_COLOURS[kind]})`;
  return element("li", "", element("span", "note", `round ${round}`), label, element("span", "", text));
}

function member(who, kind, health) {
  return element("li", "", ...(who.name ? [name(who.name)] : []), peerId(who.id), element("span", kind, health));
}

export function voter(voter, ended) {
  if (!voter.up) return member(voter, ended ? "note" : "bad", voter.trouble ?? "does not answer");
  if (voter.trouble) return member(voter, "bad", `does not vote: ${voter.trouble}`);
  return member(voter, "good", `up, at round ${voter.round}`);
}

export function verifier(verifier, ended) {
  if (verifier.up) return member(verifier, "good", `up, at round ${verifier.round}`);
  return verifier.up === null ? member(verifier, "note", "unknown") : member(verifier, ended ? "note" : "bad", "not present");
}

export function leftOut(entry) {
  return element(
    "li",
    "",
    element("span", "", `round ${entry.round}`),
    peerId(entry.id),
    element("span", "", entry.reason),
    element("span", "note", `reported by ${format.count(entry.reported_by.length, "peer")}`),
  );
}

export function completion(sample) {
  const facts = [`reward ${format.score(sample.reward)}`, ...(sample.cut_off ? ["cut off"] : []), `round ${sample.round}`];
  return element(
    "li",
    "",
    element("p", "note prompt", sample.prompt),
    sample.completion ? element("p", "completion", sample.completion) : element("p", "warn", "It wrote nothing."),
    element("p", "note", facts.join(" · "), ...(sample.answer ? [" · the answer is ", name(sample.answer)] : [])),
  );
}
