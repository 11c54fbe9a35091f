// The list of nodes, and one node.

import { get } from './api.js';
import { nodeLink, nodeMap } from './charts.js';
import { card, choice, code, empty, facts, h, meter, pager, pill, searchBox, table } from './dom.js';
import { elapsed, moment, plural, size, whole } from './format.js';

const FILTERS = [['', 'All'], ['up', 'Up'], ['draining,drained', 'Drained'], ['benched,lost', 'In trouble']];
const wanted = { state: '', search: '', pages: [] };

export const noNodes = () => empty('No nodes yet', 'Start one with ', code('dunlin agent'));

/** The map costs the server by the node, so a large one is fetched less often. */
export function nodeMapLoader() {
  let map = [], due = 0;
  return async () => {
    if (Date.now() >= due) {
      map = await get('node-map');
      due = Date.now() + 3 * map.length;
    }
    return map;
  };
}

const use = (used, all, format) => all > 0 && h('.use', meter(used / all), h('span', format(used), h('span.dim', ` / ${format(all)}`)));
const remarks = node => [node.reason, node.reserved_for && `reserved for ${node.reserved_for}`, node.stuck_tasks && plural(node.stuck_tasks, 'stuck task'),
  node.maintenance && !node.maintenance.begun && `maintenance from ${moment(node.maintenance.from)}`].filter(Boolean).join('; ');

export function nodes(refresh) {
  const loadMap = nodeMapLoader();
  const change = changes => { Object.assign(wanted, { pages: [] }, changes); refresh(); };
  return {
    title: 'Nodes',
    load: () => Promise.all([loadMap(), get('nodes', { state: wanted.state, search: wanted.search.trim(), after: wanted.pages.at(-1), limit: 50 })]),
    view: ([map, { items, next }]) => [
      h('.title', h('h1', 'Nodes'), searchBox('Name', wanted.search, search => change({ search })), choice('State', FILTERS, wanted.state, state => change({ state }))),
      map.length > 0 && card('node-map', plural(map.length, 'node'), null, nodeMap(map, 7)),
      h('section.card.flush', { 'data-id': 'list' }, items.length === 0 ? (map.length ? empty('No such nodes') : noNodes()) : table(items, node => node.name, [
        ['Name', node => h('a.row', { href: nodeLink(node.name) }, node.name)],
        ['State', node => pill(node.state)],
        ['CPUs', node => use(node.cpus_used, node.cpus, whole)],
        ['Memory', node => use(node.mem_used, node.mem, size)],
        ['GPUs', node => use(node.gpus_used, node.gpus, String)],
        ['Note', remarks, 'dim.name'],
      ])),
      pager(wanted.pages, next, pages => change({ pages })),
    ],
  };
}

export function node(_, name) {
  const pairs = (object, join) => Object.entries(object).map(join).join(', ');
  return {
    title: name,
    load: () => get(`nodes/${name}`),
    view: node => [
      h('.title', h('h1', node.name), pill(node.state), h('span.grow.dim', remarks(node))),
      h('.split',
        card('flush', plural(node.tasks.length, 'running task'), null, node.tasks.length === 0 ? empty('Nothing runs here') : table(node.tasks, task => `${task.job}.${task.index}`, [
          ['Task', task => `${task.job}.${task.index}`, 'id'],
          ['Name', task => h('a.row', { href: `#/jobs/${task.job}` }, task.name || '(no name)'), 'name'],
          ['User', task => task.user, 'dim'],
          ['Time', task => elapsed(task.started_at), 'number'],
        ])),
        card('details', 'Details', null, facts([
          ['CPUs', use(node.cpus_used, node.cpus, whole)],
          ['Memory', use(node.mem_used, node.mem, size)],
          ['GPUs', use(node.gpus_used, node.gpus, String)],
          ['Resources', pairs(node.resources, ([kind, count]) => `${node.resources_used[kind] ?? 0} of ${count} ${kind}`)],
          ['Processor', node.facts.cpu_model],
          ['GPU', node.facts.gpu_model],
          ['System', [node.facts.arch, node.facts.kernel].filter(Boolean).join(', ')],
          ['Labels', pairs(node.labels, ([key, value]) => `${key}=${value}`)],
          ['Limits by', node.enforcement],
          ['Since', moment(node.since)],
          ...node.stuck.map(task => ['Stuck', `pid ${task.pid} of task ${task.job}.${task.index}, in ${task.wchan}`]),
        ]))),
    ],
  };
}
