// The list of jobs.

import { get } from './api.js';
import { progress } from './charts.js';
import { choice, code, empty, h, pager, pill, searchBox, table } from './dom.js';
import { ago, elapsed, moment, whole } from './format.js';

const PAGE = 50;
const FILTERS = [['all', 'All'], ['', 'Unfinished'], ['running', 'Running'], ['waiting,held', 'Waiting'], ['failed', 'Failed'], ['succeeded', 'Succeeded']];
const wanted = { filter: 'all', search: '', pages: [] };

export const ended = tasks => tasks.succeeded + tasks.failed + tasks.cancelled;
export const noJobs = () => empty('The queue is empty', 'Try ', code('dunlin submit --array 1-100 -- sleep 5'));

export const jobTable = jobs => table(jobs, job => job.id, [
  ['Job', job => job.id, 'id'],
  ['Name', job => h('a.row', { href: `#/jobs/${job.id}` }, job.name || '(no name)'), 'name'],
  ['User', job => job.user, 'dim'],
  ['State', job => [pill(job.state), job.state !== 'running' && job.reason !== job.state && h('span.dim.reason', job.reason)]],
  ['Progress', job => progress(job.tasks), 'wide'],
  ['Tasks', job => [whole(ended(job.tasks)), h('span.dim', ` / ${whole(job.tasks.total)}`)], 'number'],
  ['Time', job => elapsed(job.started_at, job.finished_at), 'number'],
  ['Submitted', job => h('time', { title: moment(job.submitted_at) }, ago(job.submitted_at)), 'number.dim'],
]);

export default function jobs(refresh) {
  let isFresh = true;
  const change = changes => { Object.assign(wanted, { pages: [] }, changes); isFresh = true; refresh(); };
  const page = {
    title: 'Jobs',
    // A search of a long history shows what it has found so far, and is repeated less often.
    async load({ render, isCurrent }) {
      const { filter, search, pages } = wanted;
      const query = { all: filter === 'all', state: filter === 'all' ? '' : filter, newest_first: ['all', 'failed', 'succeeded'].includes(filter), search: search.trim(), partial: true };
      const found = { items: [], next: pages.at(-1) };
      for (let looks = 1; isCurrent(); looks++) {
        const { items, next } = await get('jobs', { ...query, after: found.next, limit: PAGE - found.items.length });
        Object.assign(found, { items: [...found.items, ...items], next });
        page.every = 2000 * Math.min(looks, 30);
        if (next == null || found.items.length === PAGE) break;
        if (isFresh) render({ ...found, isSearching: true });
      }
      isFresh &&= !isCurrent();
      return found;
    },
    view: ({ items, next, isSearching }) => [
      h('.title', h('h1', 'Jobs'), searchBox('Name, user or id', wanted.search, search => change({ search })), choice('State', FILTERS, wanted.filter, filter => change({ filter }))),
      h('section.card.flush', items.length ? jobTable(items) : isSearching ? empty('Searching…') : wanted.search || wanted.filter !== 'all' ? empty('No such jobs') : noJobs()),
      !isSearching && pager(wanted.pages, next, pages => change({ pages })),
    ],
  };
  return page;
}
