// Numbers and times, as text.

const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

export const whole = number => Math.round(number).toLocaleString('en');
export const short = number => compact.format(number);
export const percent = share => `${Math.round(100 * share || 0)}%`;
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? '' : 's'}`;
export const clock = time => new Date(time).toLocaleTimeString('en-GB');
export const moment = time => time && `${new Date(time).toLocaleDateString('sv')} ${clock(time)}`;
export const sentence = text => text.charAt(0).toUpperCase() + text.slice(1);

export function duration(seconds) {
  const digits = value => Number(value.toPrecision(value < 10 ? 2 : 3));
  if (seconds <= 0) return '0 s';
  if (seconds < 0.001) return `${digits(seconds * 1e6)} µs`;
  if (seconds < 1) return `${digits(seconds * 1000)} ms`;
  if (seconds < 60) return `${digits(seconds)} s`;
  const [large, small, size, parts] = seconds < 3600 ? ['m', 's', 1, 60] : seconds < 86400 ? ['h', 'm', 60, 60] : ['d', 'h', 3600, 24];
  const count = Math.round(seconds / size);
  return `${Math.floor(count / parts)}${large}${count % parts ? ` ${count % parts}${small}` : ''}`;
}

export function size(bytes) {
  const power = Math.min(6, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(4)).toLocaleString('en', { maximumFractionDigits: 1 })} ${['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB'][power]}`;
}

/** In seconds, with the microseconds that a Date drops. */
export const instant = time => Date.parse(`${time.slice(0, 19)}Z`) / 1000 + Number(time.slice(19, -1));
export const elapsed = (start, end) => (start ? duration((end ? instant(end) : Date.now() / 1000) - instant(start)) : '');

export function ago(time) {
  const seconds = Date.now() / 1000 - instant(time);
  return seconds < 5 ? 'just now' : `${duration(Math.round(seconds)).replace(/(?<=[mhd]) .*| /, '')} ago`;
}
