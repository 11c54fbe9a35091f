// One job: how it stands, why, when its tasks ran, and what they print.

import { follow, get, post } from './api.js';
import { histogram, nodeLink, progress, taskLegend, timeline } from './charts.js';
import { ask, card, choice, empty, facts, h, pager, pill, table, toast } from './dom.js';
import { duration, elapsed, moment, plural, sentence, size, whole } from './format.js';
import { withCode } from './overview.js';

const OUTPUT_KEPT = 200_000;
const TASK_FILTERS = [['', 'All'], ['running', 'Running'], ['failed', 'Failed']];
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;
const lastState = line => line.split('\r').findLast(Boolean) ?? '';

function waitCard({ summary, nodes, ruled_out, ahead, jobs_ahead, estimated_start, advice }) {
  return card('why', 'Why it waits', null, h('p.lead', withCode(sentence(summary))), facts([
    ...ruled_out.map(out => [`${whole(out.nodes)} of ${plural(nodes, 'node')}`, out.condition]),
    ...ahead.map(one => ['Ahead', [h('a', { href: `#/jobs/${one.job}` }, `Job ${one.job}`), ` of ${one.user}: ${one.because}`]]),
    ['Ahead', jobs_ahead > ahead.length && plural(jobs_ahead - ahead.length, 'more job')],
    ['Start', estimated_start && `about ${moment(estimated_start)}, if tasks run to their time limits`],
    ...advice.map(hint => ['Hint', withCode(hint)]),
  ]));
}

function failureCard({ job, failures, cancelled }, choose) {
  const cause = failure => h('.cause',
    h('p', h('b', plural(failure.tasks, 'task')), `: ${failure.cause}${failure.node ? `, on ${failure.node}` : ''}. `,
      h('button.link', { onclick: () => choose(failure.first_task, true) }, `Output of ${job}.${failure.first_task}`)),
    failure.stderr.length > 0 && h('pre', failure.stderr.join('\n')));
  return card('failures', failures.length ? 'Why tasks failed' : 'Why it was cancelled', null, failures.map(cause), cancelled && h('p', withCode(sentence(cancelled))));
}

function details(job) {
  const quoted = word => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const need = [plural(job.cpus, 'CPU'), job.mem && size(job.mem), job.gpus && `${job.gpus} GPU`, ...Object.entries(job.resources).map(([name, count]) => `${count} ${name}`)];
  return card('details', 'Details', null, facts([
    ['Command', h('code', job.command.map(quoted).join(' '))],
    ['Folder', job.cwd],
    ['Each task', need.filter(Boolean).join(', ') + (job.nodes > 1 ? `, on each of ${job.nodes} nodes` : '')],
    ['Used', job.used && `${job.used.mean_cpus.toFixed(2)} CPUs on average, and at most ${size(job.used.peak_mem)}`],
    ['Array', job.tasks.total > 1 && job.array],
    ['Time limit', job.time_limit_seconds && duration(job.time_limit_seconds)],
    ['Requires', job.require],
    ['Partition', job.partition],
    ['Account', job.account],
    ['Depends on', job.after.length > 0 && job.after.map(({ job: parent, kind }, at) => [at > 0 && ', ', h('a', { href: `#/jobs/${parent}` }, `${parent} (${kind})`)])],
    ['Submitted', moment(job.submitted_at)],
    ['Started', moment(job.started_at)],
    ['Finished', moment(job.finished_at)],
  ]));
}

/** Keeps the end of a stream in `pane`, and stays at the bottom unless the reader has scrolled up. */
function watchOutput(pane, path, stderr) {
  const stop = new AbortController();
  let text = '';
  pane.textContent = '';
  const take = piece => {
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 30;
    text = (text + piece).slice(-OUTPUT_KEPT);
    pane.textContent = text.replace(TERMINAL_CODES, '').split('\n').map(lastState).join('\n');
    if (isAtEnd) pane.scrollTop = pane.scrollHeight;
  };
  follow(path, { stderr, tail_bytes: OUTPUT_KEPT, follow: true }, stop.signal, take).catch(() => stop.abort());
  return stop;
}

export default function job(refresh, id) {
  const path = `jobs/${id}`;
  const wanted = { state: '', pages: [], index: null, stderr: false };
  const change = changes => { Object.assign(wanted, changes); refresh(); };
  const choose = (index, stderr = wanted.stderr) => {
    change({ index, stderr });
    document.querySelector('.output').scrollIntoView({ block: 'nearest' });
  };
  let output, latest;

  async function act(verb, title, text, done) {
    if (!await ask(title, text, `${sentence(verb)} job ${latest.id}`)) return;
    await post(`jobs/${latest.id}/${verb}`).then(({ tasks }) => toast(`${done} ${plural(tasks, 'task')}`), error => toast(sentence(error.message)));
    refresh();
  }
  const retriable = () => latest.tasks.failed + latest.tasks.cancelled;
  const cancel = () => latest && !latest.finished_at && act('cancel', `Cancel ${latest.name}?`, 'Its running tasks are ended, and the others do not start.', 'Cancelled');
  const retry = () => latest && retriable() > 0 && act('retry', `Retry ${latest.name}?`, `This queues ${plural(retriable(), 'failed or cancelled task')} again.`, 'Queued');

  const taskTable = (job, tasks) => table(tasks, task => task.index, [
    ['Task', task => h('button.row', { onclick: () => choose(task.index) }, `${job.id}.${task.index}`)],
    ['State', task => pill(task.state)],
    ['Node', task => task.node && h('a.over', { href: nodeLink(task.node) }, task.node)],
    ['Time', task => elapsed(task.started_at, task.finished_at), 'number'],
    ['Note', task => [task.reason === 'exit' ? `exit code ${task.exit_code}` : task.reason, task.item ?? (task.row && Object.values(task.row).join(' '))].filter(Boolean).join(' · '), 'dim.name'],
  ], task => ({ 'aria-selected': String(task.index === wanted.index) }));

  const page = {
    title: `Job ${id}`,
    keys: { c: cancel, r: retry },
    async load() {
      const job = await get(path);
      const needsWhy = !job.finished_at || job.tasks.cancelled > 0;
      const [why, spans, tasks] = await Promise.all([needsWhy ? get(`${path}/why`) : { job: job.id, failures: job.failures }, get(`${path}/timeline`),
        get(`${path}/tasks`, { state: wanted.state, after: wanted.pages.at(-1), limit: 50 })]);
      wanted.index ??= (spans.attempts.find(attempt => !attempt.finished_at) ?? tasks.items[0])?.index;
      const task = wanted.index != null && (tasks.items.find(one => one.index === wanted.index) ?? (await get(`jobs/${job.id}.${wanted.index}/tasks`)).items[0]);
      page.every = job.finished_at ? 10_000 : 2000;
      return { job, why, spans, tasks, task };
    },
    view({ job, why, spans, tasks, task }) {
      latest = job;
      const times = histogram(spans.attempts);
      return [
        h('.title', h('h1', h('span.dim', `${job.id} `), job.name), pill(job.state), h('span.grow.dim', [job.user, elapsed(job.started_at, job.finished_at)].filter(Boolean).join(' · ')),
          h('button', { 'data-id': 'retry', disabled: retriable() === 0, onclick: retry }, 'Retry'),
          h('button.danger', { 'data-id': 'cancel', disabled: job.finished_at != null, onclick: cancel }, 'Cancel')),
        h('section.card.standing', { 'data-id': 'standing' }, progress(job.tasks), taskLegend(job.tasks)),
        h('.pair', { 'data-id': 'reasons' }, why.waiting && waitCard(why.waiting), (why.failures.length > 0 || why.cancelled) && failureCard(why, choose)),
        spans.attempts.length > 0 && h('.split', { 'data-id': 'charts' },
          card('timeline', 'Timeline', spans.sampled && h('span.dim', 'An even sample of its tasks'), timeline(job.id, spans.attempts, choose)),
          card('histogram', 'Run times', times && h('span.dim', `Median ${duration(times.median)} · longest ${duration(times.longest)}${spans.sampled ? ' in the sample' : ''}`),
            times?.chart ?? empty('No task has ended yet'))),
        h('.pair', { 'data-id': 'work' },
          card('flush.tasks', 'Tasks', choice('State', TASK_FILTERS, wanted.state, state => change({ state, pages: [] })),
            tasks.items.length ? taskTable(job, tasks.items) : empty('No such tasks'), pager(wanted.pages, tasks.next, pages => change({ pages }))),
          card('flush.output', task ? `Output of ${job.id}.${task.index}` : 'Output', choice('Stream', [[false, 'stdout'], [true, 'stderr']], wanted.stderr, stderr => change({ stderr })),
            h('pre', { 'data-own': true, tabindex: 0, role: 'log', 'aria-live': 'off', 'aria-label': 'Output' }))),
        details(job),
      ];
    },
    shown({ job, task }) {
      const pane = document.querySelector('.output pre');
      if (!task || document.hidden) return;
      // A retry is another stream, and so is one that was cut off.
      const name = [task.index, task.started_at, wanted.stderr].join();
      if (output?.name === name && output.pane === pane && !output.stop.signal.aborted) return;
      output?.stop.abort();
      output = task.started_at ? { name, pane, stop: watchOutput(pane, `jobs/${job.id}.${task.index}/logs`, wanted.stderr) } : pane.replaceChildren();
    },
    // A browser allows a site few connections, and each stream holds one.
    pause: () => output?.stop.abort(),
  };
  return page;
}
