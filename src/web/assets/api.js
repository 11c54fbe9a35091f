// The HTTP API, with the key of this browser's login.

const PATIENCE = 20_000;
const root = document.documentElement;
if (root.dataset.key) {
  localStorage.setItem('key', root.dataset.key);
  history.replaceState(null, '', '/');
}
delete root.dataset.key;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function send(path, query, options) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== '');
  const headers = { authorization: `Bearer ${localStorage.getItem('key')}` };
  const response = await fetch(`/api/v1/${path}${given.length ? '?' : ''}${new URLSearchParams(given)}`, { headers, signal: AbortSignal.timeout(PATIENCE), ...options });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).error);
  return response;
}

export const get = async (path, query = {}) => (await send(path, query)).json();
export const post = async path => (await send(path, {}, { method: 'POST' })).json();

export async function follow(path, query, signal, take) {
  const reader = (await send(path, query, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) take(piece.value);
}
