// Chooses the page, keeps it fresh, and takes the keys.
//
// A page is a function of its controls and its subject. It gives {title, load, view}, and perhaps every, keys, shown and pause.

import { get, post, Refusal } from './api.js';
import { ask, code, empty, facts, h, morph } from './dom.js';
import { sentence } from './format.js';
import health from './health.js';
import job from './job.js';
import jobs from './jobs.js';
import { node, nodes } from './nodes.js';
import overview from './overview.js';

const PAGES = { '': [overview], jobs: [jobs, job], nodes: [nodes, node], health: [health] };
const KEYS = [['1 to 4', 'Go to a page'], ['/', 'Search'], ['j and k', 'The next row, and the one before'], ['Enter', 'Open it'],
  ['c and r', 'Cancel or retry the job that is open'], ['t', 'Light or dark'], ['?', 'These keys']];

const main = document.querySelector('main');
const tabs = [...document.querySelectorAll('nav a')];
const byId = id => document.getElementById(id);
let page, timer, turn = 0;

function show(...content) {
  morph(main, h('main', { tabindex: -1 }, content));
}

function showLink(kind, text) {
  if (byId('link').className !== kind) Object.assign(byId('link'), { className: kind, textContent: text });
}

async function refresh() {
  clearTimeout(timer);
  const own = ++turn;
  const isCurrent = () => own === turn;
  const render = data => {
    if (!isCurrent()) return;
    show(page.view(data));
    page.shown?.(data);
  };
  try {
    render(await page.load({ render, isCurrent }));
    showLink('succeeded', 'Live');
  } catch (error) {
    if (!isCurrent()) return;
    if (error.status === 401) {
      showLink('waiting', 'Logged out');
      return show(empty('You are not logged in', 'Run ', code('dunlin web'), ' and open the address that it prints.'));
    }
    if (error instanceof Refusal && error.status < 500) show(empty(sentence(error.message)));
    else showLink('failed', 'No answer; trying again');
    if (!(error instanceof Refusal)) console.warn(error);
  }
  if (isCurrent()) timer = setTimeout(() => document.hidden || refresh(), page.every ?? 2000);
}

function route() {
  const [section = '', subject] = location.hash.split('/').slice(1);
  const make = (Object.hasOwn(PAGES, section) && PAGES[section][subject ? 1 : 0]) || overview;
  page?.pause?.();
  page = make(refresh, subject);
  document.title = `${page.title} · dunlin`;
  for (const tab of tabs) tab.ariaCurrent = tab.hash === `#/${section}` ? 'page' : null;
  byId('tip').hidden = true;
  main.replaceChildren();
  main.focus({ preventScroll: true });
  refresh();
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
}

function flipTheme() {
  const isDark = (document.documentElement.dataset.theme ?? (matchMedia('(prefers-color-scheme: dark)').matches && 'dark')) === 'dark';
  localStorage.setItem('theme', isDark ? 'light' : 'dark');
  setTheme(localStorage.getItem('theme'));
}

function step(by) {
  const rows = [...main.querySelectorAll('tbody .row')];
  rows[Math.max(0, Math.min(rows.length - 1, rows.indexOf(document.activeElement) + by))]?.focus();
}

function search() {
  const box = main.querySelector('input');
  if (box) box.focus();
  else location.hash = '#/jobs';
}

const showKeys = () => ask('Keys', facts(KEYS.map(([key, meaning]) => [h('kbd', key), meaning])));

addEventListener('keydown', event => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector('dialog').open) return;
  if (event.target.matches('input')) {
    if (['Enter', 'ArrowDown'].includes(event.key)) step(1);
    return;
  }
  const go = tabs[event.key - 1] && (() => tabs[event.key - 1].click());
  const act = go ?? { '/': search, j: () => step(1), k: () => step(-1), t: flipTheme, '?': showKeys, ...page.keys }[event.key];
  if (act) event.preventDefault();
  act?.();
});
addEventListener('hashchange', route);
addEventListener('visibilitychange', () => (document.hidden ? page.pause?.() : refresh()));
byId('theme').onclick = flipTheme;
byId('help').onclick = showKeys;
byId('logout').onclick = async () => {
  await post('logout').catch(() => {});
  localStorage.removeItem('key');
  location.reload();
};
setTheme(localStorage.getItem('theme'));
route();
get('me').then(me => { byId('user').textContent = me.user ?? 'monitor'; }, () => {});
