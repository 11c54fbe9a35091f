// Builds and updates the page. Text only ever becomes text nodes: the page's policy forbids parsing a string as markup.

const SVG = new Set(['svg', 'path', 'line', 'circle']);
const PROPERTIES = ['onclick', 'oninput', 'onpointermove', 'onpointerleave'];

/** `h('a.big.red', {href}, ...children)`. Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const element = SVG.has(tag) ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag || 'div');
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (PROPERTIES.includes(name)) element[name] = value;
    else if (value != null && value !== false) setAttribute(element, name, value === true ? '' : value);
  }
  element.append(...children.flat(Infinity).filter(child => child != null && child !== false));
  return element;
}

function setAttribute(element, name, value) {
  // The policy forbids the attribute, but not this.
  if (name === 'style') element.style.cssText = value;
  else element.setAttribute(name, value);
}

const identity = node => `${node.nodeName} ${node.dataset?.id ?? ''}`;

/** Makes `old` look like `fresh` in place, so that focus, selection and scrolling outlast a refresh. */
export function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if ('own' in old.dataset) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  for (const name of PROPERTIES) old[name] = fresh[name];
  const children = [...fresh.childNodes];
  const wanted = new Set(children.map(identity));
  for (const child of [...old.childNodes]) if (!wanted.has(identity(child))) child.remove();
  children.forEach((child, at) => {
    const here = old.childNodes[at];
    if (here && identity(here) === identity(child)) morph(here, child);
    else old.insertBefore(child, here ?? null);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

export const card = (id, title, aside, ...body) => h(`section.card.${id}`, { 'data-id': id }, h('.head', h('h2', title), aside), body);
export const pill = state => h(`span.pill.${state}`, state);
export const empty = (title, ...hint) => h('.empty', h('strong', title), hint.length > 0 && h('p', hint));
export const code = text => h('code', text);

/** Each column is [title, cell of an item, class]. */
export function table(items, id, columns, attributes = () => ({})) {
  const row = item => h('tr', { 'data-id': id(item), ...attributes(item) }, columns.map(([, cell, kind = '']) => h(`td.${kind}`, cell(item))));
  const head = h('tr', columns.map(([title, , kind = '']) => h(`th.${kind}`, { scope: 'col' }, title)));
  return h('.scroll', h('table', h('thead', head), h('tbody', items.map(row))));
}

/** Each option is [value, label]. */
export function choice(label, options, chosen, choose) {
  const button = ([value, text]) => h('button', { 'aria-pressed': String(value === chosen), onclick: () => choose(value) }, text);
  return h('.choice', { role: 'group', 'aria-label': label }, options.map(button));
}

export function searchBox(label, value, change) {
  return h('input', { type: 'search', 'data-id': 'search', 'aria-label': label, placeholder: `${label}  /`, value, oninput: event => change(event.target.value) });
}

/** `pages` holds the cursor of each page before the present one. */
export function pager(pages, next, turn) {
  return (pages.length > 0 || next != null) && h('.pager',
    h('button', { disabled: pages.length === 0, onclick: () => turn(pages.slice(0, -1)) }, 'Previous'),
    h('span.dim', `Page ${pages.length + 1}`),
    h('button', { disabled: next == null, onclick: () => turn([...pages, next]) }, 'Next'));
}

export function facts(pairs) {
  return h('dl', pairs.filter(([, value]) => value).map(([name, value]) => h('', h('dt', name), h('dd', value))));
}

export function meter(share, kind = 'running') {
  return h('.bar.thin', h(`i.${kind}`, { style: `width:${Math.min(100, 100 * share || 0)}%` }));
}

/** Attributes for an element that has a tooltip. `describe` gets the pointer's place, from 0 to 1 each way, and gives lines. */
export function hover(describe, choose) {
  const tip = document.getElementById('tip');
  const place = event => {
    const box = event.currentTarget.getBoundingClientRect();
    return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height].map(share => Math.min(0.9999, Math.max(0, share)));
  };
  const onpointermove = event => {
    const lines = describe(...place(event));
    tip.hidden = !lines;
    if (!lines) return;
    tip.replaceChildren(...lines.filter(Boolean).map(line => h('', line)));
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  };
  return { onpointermove, onpointerleave: () => { tip.hidden = true; }, onclick: choose && (event => choose(...place(event))) };
}

/** Resolves to whether the user agreed. Without an action it only informs. */
export function ask(title, body, action) {
  const dialog = document.querySelector('dialog');
  const button = (selector, text, value) => h(selector, { onclick: () => dialog.close(value) }, text);
  dialog.returnValue = '';
  dialog.setAttribute('aria-label', title);
  dialog.replaceChildren(h('h2', title), h('', body), h('.actions', button('button', action ? 'Go back' : 'Close', ''), action && button('button.primary', action, 'yes')));
  dialog.showModal();
  return new Promise(resolve => { dialog.onclose = () => resolve(dialog.returnValue === 'yes'); });
}

export function toast(text) {
  const note = h('', text);
  document.getElementById('toast').replaceChildren(note);
  setTimeout(() => note.remove(), 6000);
}
