// What `doctor` finds, and the actors with their mailboxes.

import { get } from './api.js';
import { card, empty, h, meter, table } from './dom.js';
import { clock, duration, elapsed, percent, sentence, whole } from './format.js';
import { withCode } from './overview.js';

/** It sends a message to every node. */
const EXAMINE_EVERY = 60_000;
const ROLES = {
  supervisor: 'Starts and watches the others', queue: 'Jobs, fair share and limits', negotiator: 'Matches tasks to its nodes',
  store: 'Commits to disk', nodes: 'One for each node', sessions: 'One for each client',
};

function findings(diagnosis, problems) {
  if (!diagnosis) return empty('Examining…');
  if (diagnosis.error) return [problems.map(problem => h('p', withCode(sentence(problem)))), h('p.dim', `No diagnosis: ${diagnosis.error}.`)];
  if (diagnosis.findings.length === 0) return h('.well', h('i'), h('', h('strong', 'All is well'), h('p.dim', 'Actors, disk, nodes, clocks and the queue show nothing wrong.')));
  return diagnosis.findings.map(({ summary, evidence, advice }) => h('article.finding',
    h('h3', sentence(summary)), h('ul', evidence.map(line => h('li', withCode(line)))), h('p', h('b', 'What to do: '), withCode(advice))));
}

function actorTree(actors) {
  const micros = value => duration(value / 1e6);
  const branch = actor => (actor === actors[0] ? '' : actor === actors.at(-1) ? 'branch.last' : 'branch');
  return table(actors, actor => actor.name, [
    ['Actor', actor => h(`span.${branch(actor)}`, h('b', actor.name), ['nodes', 'sessions'].includes(actor.name) && h('span.dim', ` × ${whole(actor.count)}`)), 'tree'],
    ['Role', actor => ROLES[actor.name.replace(/-\d+$/, '')], 'dim'],
    ['Busy', actor => h('.use', meter(actor.busy, actor.busy > 0.7 ? 'failed' : 'running'), percent(actor.busy))],
    ['Mailbox', actor => whole(actor.depth), 'number'],
    ['Wait p99', actor => micros(actor.wait_p99_us), 'number'],
    ['Handle p99', actor => micros(actor.handle_p99_us), 'number'],
    ['Handled', actor => whole(actor.handled), 'number'],
    ['Restarts', actor => actor.restarts, 'number'],
  ]);
}

export default function health(refresh) {
  let diagnosis, examinedAt = 0;
  async function examine() {
    examinedAt = Date.now();
    diagnosis = await get('doctor').then(found => ({ findings: found }), error => ({ error: error.message }));
    refresh();
  }
  return {
    title: 'Health',
    load() {
      if (Date.now() - examinedAt > EXAMINE_EVERY) examine();
      return get('status');
    },
    view: status => [
      h('.title', h('h1', 'Health'), h('span.dim', `Version ${status.version} · up ${elapsed(status.started_at)} · pid ${status.pid}`)),
      card('doctor', 'Doctor', h('span.dim', `As of ${clock(examinedAt)} `, h('button', { onclick: examine }, 'Examine again')), findings(diagnosis, status.problems)),
      card('flush', 'Actors', h('span.dim', 'Over the last 30 to 60 s'), actorTree(status.actors)),
    ],
  };
}
