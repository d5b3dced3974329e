// Numbers for people. One that is not known, such as the mean of nothing, is a dash.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const known = (write) => (value) => (Number.isFinite(value) ? write(value) : "–");
const rounded = (value) => Number(value.toPrecision(3));

export const count = known((value) => compact.format(value));

export const percent = known((share) => `${(100 * share).toFixed(share && share < 0.1 ? 1 : 0)}%`);

export const duration = known((seconds) => {
  if (seconds < 1) return `${rounded(1000 * seconds)} ms`;
  if (seconds < 120) return `${rounded(seconds)} s`;
  return seconds < 7200 ? `${rounded(seconds / 60)} min` : `${rounded(seconds / 3600)} h`;
});

export const bytes = known((size) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), units.length - 1);
  return `${rounded(size / 1024 ** power)} ${units[power]}`;
});
