// The cluster at a glance.

import { get } from './api.js';
import { nodeLink, nodeMap, timeChart } from './charts.js';
import { card, choice, code, empty, h } from './dom.js';
import { ago, duration, percent, plural, sentence, short, size, whole } from './format.js';
import { jobTable, noJobs } from './jobs.js';
import { nodeMapLoader, noNodes } from './nodes.js';

const SPANS = [['5m', '5 min'], ['1h', 'Hour'], ['24h', 'Day']];
const EVENT_KINDS = { submitted: 'waiting', started: 'running', released: 'waiting', edited: 'waiting', retried: 'waiting' };
let span = '5m';

const figure = (id, title, value, unit, note, chart) =>
  h('section.card.figure', { 'data-id': id }, h('h2', title), h('.value', value, h('span', unit)), h('.dim.note', note), chart);

function figures({ nodes, queue }, history) {
  const { points, step_seconds: step } = history;
  const sum = name => points.reduce((total, point) => total + point[name] * step, 0);
  const last = points.at(-1);
  const start = points.findLast(point => point.start_median_seconds != null);
  const [latency, latencyUnit] = start ? duration(start.start_median_seconds).split(/ (?=\D)/) : ['–'];
  const worst = Math.max(0, ...points.map(point => point.start_worst_seconds));
  const gpus = nodes.gpus > 0 ? `${whole(nodes.gpus_used)} of ${plural(nodes.gpus, 'GPU')}` : `${size(nodes.mem_used)} reserved`;
  const series = (name, kind, field) => ({ name, kind, read: point => point[field] });
  return h('.figures',
    figure('throughput', 'Throughput', short(last ? last.succeeded + last.failed : 0), 'tasks/s', `${short(sum('succeeded'))} succeeded · ${short(sum('failed'))} failed`,
      timeChart('Tasks that ended, per second', history, [series('succeeded', 'succeeded', 'succeeded'), series('failed', 'failed', 'failed')], rate => `${short(rate)}/s`)),
    figure('latency', 'Start latency', latency, latencyUnit, start ? `Submit to start · worst ${duration(worst)}` : 'No job has started in this time',
      timeChart('From submit to start', history, [series('worst', 'faint', 'start_worst_seconds'), series('median', 'accent', 'start_median_seconds')], duration, { dots: true })),
    figure('cpus', 'CPUs in use', percent(nodes.cpus_used / nodes.cpus), `of ${whole(nodes.cpus)}`, `${plural(queue.tasks.running, 'running task')} · ${gpus}`,
      timeChart('CPUs in use', history, [series('in use', 'running', 'cpus_used')], short, { ceiling: Math.max(0, ...points.map(point => point.cpus)) })),
    figure('queue', 'Waiting', short(queue.tasks.waiting), 'tasks', `${plural(queue.jobs, 'unfinished job')} · ${short(queue.tasks.held)} held`,
      timeChart('Waiting tasks', history, [series('waiting', 'violet', 'waiting_tasks')], short)));
}

function activity(events) {
  const line = ({ cursor, at, kind, job, name, node }) => {
    const what = kind.replace('node-', '');
    const subject = job ? h('a', { href: `#/jobs/${job}` }, h('span.dim', `${job} `), name) : h('a', { href: nodeLink(node) }, node);
    return h('li', { 'data-id': cursor }, h(`i.${EVENT_KINDS[what] ?? what}`), subject, h('span', what), h('time.dim', { datetime: at }, ago(at)));
  };
  return events.length ? h('ul.events', events.toReversed().map(line)) : empty('Nothing has happened yet');
}

export const withCode = text => text.split('`').map((part, at) => (at % 2 ? code(part) : part));

export default function overview(refresh) {
  const loadMap = nodeMapLoader();
  return {
    title: 'Overview',
    load: () => Promise.all([get('status'), get('history', { span }), loadMap(), get('jobs', { limit: 8 }), get('events', { limit: 8 })]),
    view: ([status, history, map, jobs, events]) => [
      h('.title', h('h1', 'Overview'), choice('Span', SPANS, span, chosen => { span = chosen; refresh(); })),
      status.problems.length > 0 && h('aside.banner', h('', status.problems.map(problem => h('p', withCode(sentence(problem))))), h('a', { href: '#/health' }, 'Diagnose')),
      figures(status, history),
      h('.split', { 'data-id': 'middle' },
        card('node-map', 'Nodes', h('a.dim', { href: '#/nodes' }, Object.entries(status.nodes.states).map(([state, count]) => `${whole(count)} ${state}`).join(' · ')),
          map.length ? nodeMap(map, 3.8) : noNodes()),
        card('activity', 'Activity', null, activity(events.items))),
      card('flush', 'Unfinished jobs', h('a.dim', { href: '#/jobs' }, jobs.next ? `All ${whole(status.queue.jobs)}` : 'All jobs'), jobs.items.length ? jobTable(jobs.items) : noJobs()),
    ],
  };
}
