// How numbers are written. Each gives a dash for one that is unknown.

const known = (write) => (value) => (value == null ? "–" : write(value));
const digits = (value) => String(Number(value.toPrecision(3)));

export const score = known((value) => value.toFixed(2));
export const figure = known((value) => (value && Math.abs(value) < 0.001 ? value.toExponential(1) : digits(value)));
export const signed = known((value) => (value > 0 ? "+" : "") + value.toFixed(3));
export const whole = known((value) => value.toLocaleString("en"));
export const percent = known((share) => `${(100 * share).toFixed(1)}%`);
export const seconds = known((value) => (value < 120 ? `${value.toFixed(1)} s` : `${(value / 60).toFixed(1)} min`));
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const bytes = known((size) => {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(Number(size.toPrecision(3))) / 3)));
  return `${digits(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
});

export const saving = (ours, theirs) => {
  if (!ours || !theirs) return "–";
  return theirs >= ours ? `${digits(theirs / ours)}× less` : `${digits(ours / theirs)}× more`;
};

export const median = (values) => values.toSorted((a, b) => a - b)[Math.floor((values.length - 1) / 2)];
export const sum = (values) => values.reduce((total, value) => total + value, 0);
