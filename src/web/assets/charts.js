// Charts, as SVG that stretches to its box. Each kind of mark is one path, so their number costs little.

import { h, hover } from './dom.js';
import { clock, duration, instant, percent, plural, whole } from './format.js';

const STATES = ['succeeded', 'failed', 'cancelled', 'running', 'held', 'waiting'];
const SIDE = 1000;

const canvas = (label, attributes, ...marks) =>
  h('svg', { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: 'none', role: 'img', 'aria-label': label, ...attributes }, marks);
const box = (x, y, width, height) => `M${x.toFixed(1)} ${y.toFixed(1)}h${width.toFixed(1)}v${height.toFixed(1)}h${-width.toFixed(1)}z`;
const axis = labels => h('.axis', labels.map(label => h('span', label)));

/** One path for each kind. `marks` are [kind, outline]. */
function paths(selector, marks) {
  const kinds = new Map();
  for (const [kind, outline] of marks) kinds.set(kind, (kinds.get(kind) ?? '') + outline);
  return [...kinds].map(([kind, d]) => h(`path.${selector}.${kind}`, { d }));
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find(factor => factor * unit >= value);
}

export function progress(tasks) {
  const part = state => tasks[state] > 0 && h(`i.${state}`, { style: `flex-grow:${100 * tasks[state] / tasks.total}` });
  return h('.bar', { role: 'img', 'aria-label': STATES.filter(state => tasks[state]).map(state => `${tasks[state]} ${state}`).join(', ') }, STATES.map(part));
}

export const legend = entries => h('.legend', entries.map(([kind, ...label]) => h('span', h(`i.${kind}`), label)));
export const taskLegend = tasks => legend(STATES.filter(state => tasks[state]).map(state => [state, h('b', whole(tasks[state])), ` ${state}`]));

/** Each series is {name, kind, read}. The first is an area and the others are dots; with `dots` all are, on a scale of logarithms. */
export function timeChart(label, history, series, format, { ceiling = 0, dots = false } = {}) {
  const { points, step_seconds: step } = history;
  // A young server's few points are spread over a part of the span.
  const slots = Math.min(history.capacity, 30 * Math.max(1, Math.ceil(points.length / 30)));
  const missing = slots - points.length;
  const values = series.flatMap(({ read }) => points.map(read)).filter(value => value != null);
  const most = Math.max(0, ...values);
  const top = dots ? 10 ** Math.ceil(Math.log10(Math.max(0.1, most))) : ceiling >= most && ceiling > 0 ? ceiling : roundUp(most || 1);
  const height = dots ? value => Math.log(Math.max(1, value * 1000)) / Math.log(top * 1000) : value => value / top;
  const x = at => (SIDE * (missing + at) / (slots - 1)).toFixed(1);
  const y = value => (SIDE * (1 - height(value))).toFixed(1);
  const draw = ({ kind, read }, number) => {
    const present = points.map((point, at) => [at, read(point)]).filter(([, value]) => (number > 0 ? value > 0 : value != null));
    if (present.length === 0) return null;
    if (dots || number > 0) return h(`path.dots.${kind}`, { d: present.map(([at, value]) => `M${x(at)} ${y(value)}h0`).join('') });
    const line = present.map(([at, value]) => `${x(at)} ${y(value)}`).join('L');
    return [h(`path.area.${kind}`, { d: `M${x(0)} ${SIDE}L${line}V${SIDE}z` }), h(`path.line.${kind}`, { d: `M${line}` })];
  };
  const describe = share => {
    const point = points[Math.round(share * (slots - 1)) - missing];
    return point && [clock(point.at), ...series.map(({ name, read }) => read(point) != null && `${name}: ${format(read(point))}`)];
  };
  return h('.chart', h('.plot', h('span.top', format(top)), canvas(label, hover(describe), series.map(draw))), axis([`${duration(slots * step)} ago`, 'now']));
}

const outcome = attempt => (!attempt.finished_at ? 'running' : !attempt.reason ? 'succeeded' : ['cancelled', 'preempted', 'requeued'].includes(attempt.reason) ? 'cancelled' : 'failed');
const runTime = attempt => (attempt.finished_at ? instant(attempt.finished_at) : Date.now() / 1000) - instant(attempt.started_at);

/** A row for each task. */
export function timeline(job, attempts, choose) {
  const indices = [...new Set(attempts.map(attempt => attempt.index))];
  const rows = new Map(indices.map((index, row) => [index, row]));
  const starts = attempts.map(attempt => instant(attempt.started_at));
  const first = Math.min(...starts);
  const span = Math.max(1e-4, ...attempts.map((attempt, at) => starts[at] - first + runTime(attempt)));
  const lanes = Math.max(8, indices.length);
  const [pitch, gap] = [SIDE / lanes, lanes <= 80 ? 0.25 : 0];
  const marks = attempts.map((attempt, at) => [outcome(attempt), box(
    Math.min(SIDE - 3, SIDE * (starts[at] - first) / span), pitch * (rows.get(attempt.index) + gap / 2),
    Math.max(3, SIDE * runTime(attempt) / span), Math.max(6, pitch * (1 - gap)))]);
  // Failures are drawn last, so that none is hidden.
  marks.sort(([one], [other]) => (one === 'failed') - (other === 'failed'));
  const indexAt = y => indices[Math.floor(y * lanes)];
  const describe = (_, y) => indexAt(y) != null && [`Task ${job}.${indexAt(y)}`, ...attempts.filter(attempt => attempt.index === indexAt(y)).map(attempt =>
    `${attempt.reason ?? outcome(attempt)}, ${duration(runTime(attempt))} on ${attempt.node}`)];
  const plot = canvas('When each task ran', hover(describe, (_, y) => indexAt(y) != null && choose(indexAt(y))), paths('solid', marks));
  return h('.chart.tall', h('.plot.columns', plot), axis([0, 1, 2, 3, 4].map(quarter => (quarter ? `+${duration(span * quarter / 4)}` : clock(first * 1000)))));
}

export function histogram(attempts) {
  const ended = attempts.filter(attempt => attempt.finished_at);
  if (ended.length === 0) return null;
  const times = ended.map(runTime).sort((one, other) => one - other);
  const [count, top] = [24, roundUp(Math.max(1e-3, times.at(-1)))];
  const bins = Array.from({ length: count }, () => ({ succeeded: 0, cancelled: 0, failed: 0, all: 0 }));
  for (const attempt of ended) {
    const bin = bins[Math.min(count - 1, Math.floor(count * Math.max(0, runTime(attempt)) / top))];
    bin[outcome(attempt)] += 1;
    bin.all += 1;
  }
  const [unit, width] = [0.94 * SIDE / Math.max(...bins.map(bin => bin.all)), SIDE / count];
  const marks = bins.flatMap((bin, at) => {
    let y = SIDE;
    return ['succeeded', 'cancelled', 'failed'].filter(kind => bin[kind]).map(kind => [kind, box(width * (at + 0.08), y -= unit * bin[kind], width * 0.84, unit * bin[kind])]);
  });
  const describe = x => {
    const at = Math.floor(x * count);
    return [`${duration(top * at / count)} to ${duration(top * (at + 1) / count)}`, plural(bins[at].all, 'attempt')];
  };
  const chart = h('.chart.tall', h('.plot', canvas('Run times', hover(describe), paths('solid', marks))), axis([0, 0.5, 1].map(share => duration(top * share))));
  return { chart, median: times[(times.length - 1) >> 1], longest: times.at(-1) };
}

const load = node => node.cpus_used / node.cpus || 0;
const shade = node => (node.state !== 'up' ? node.state : `load-${load(node) >= 1 ? 4 : load(node) > 0 ? 1 + Math.floor(3 * load(node)) : 0}`);
export const nodeLink = name => `#/nodes/${encodeURIComponent(name)}`;

/** A few nodes get a tile each, with its name. */
export function nodeMap(nodes, aspect) {
  const key = legend([['load-0', 'idle'], ['load-2', 'in part'], ['load-4', 'full'], ['drained', 'drained'], ['benched', 'benched'], ['lost', 'lost']]);
  const byName = new Intl.Collator('en', { numeric: true });
  nodes = [...nodes].sort((one, other) => byName.compare(one.name, other.name));
  if (nodes.length <= 24) {
    const tile = node => h(`a.tile.${shade(node)}`, { href: nodeLink(node.name), 'data-id': node.name },
      h('b', node.name), h('span.dim', node.state === 'up' ? `${node.cpus_used} of ${plural(node.cpus, 'CPU')}` : node.state),
      h('.bar.thin', h('i', { style: `width:${node.state === 'up' ? percent(load(node)) : '100%'}` })));
    return h('.tiles', nodes.map(tile));
  }
  const columns = Math.ceil(Math.sqrt(Math.max(nodes.length, 20 * aspect) * aspect));
  const rows = Math.ceil(nodes.length / columns);
  const nodeAt = (x, y) => nodes[Math.floor(y * rows) * columns + Math.floor(x * columns)];
  const describe = (x, y) => nodeAt(x, y) && [nodeAt(x, y).name, `${nodeAt(x, y).state}, ${nodeAt(x, y).cpus_used} of ${plural(nodeAt(x, y).cpus, 'CPU')}`];
  const open = (x, y) => { if (nodeAt(x, y)) location.hash = nodeLink(nodeAt(x, y).name); };
  const marks = nodes.map((node, at) => [shade(node), box(10 * (at % columns) + 2.2, 10 * Math.floor(at / columns) + 2.2, 5.6, 5.6)]);
  return [h('svg.map', { viewBox: `0 0 ${10 * columns} ${10 * rows}`, role: 'img', 'aria-label': 'The load of each node', ...hover(describe, open) }, paths('cell', marks)), key];
}
