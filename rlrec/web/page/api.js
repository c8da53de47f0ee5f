// Asking the server, and the part of the address that says what the page shows.

/** @typedef {Record<string, string | number | null | undefined>} Parameters */

/**
 * Sends a request, and throws an error with a message for the user if it fails.
 * @param {string} path
 * @param {Parameters} parameters
 * @param {RequestInit} options
 */
export async function request(path, parameters = {}, options = {}) {
  const query = withParameters(new URLSearchParams(), parameters);
  const response = await fetch(`api/${path}?${query}`, options).catch((error) => {
    if (options.signal?.aborted) throw error;
    throw new Error(
      "rlrec does not answer. Check that it still runs, and that any tunnel is open.",
    );
  });
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type")?.includes("json");
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

/**
 * @param {string} path
 * @param {Parameters} parameters
 */
export async function ask(path, parameters = {}) {
  return (await request(path, parameters)).json();
}

/**
 * @param {URLSearchParams} query
 * @param {Parameters} changes An empty value removes its parameter.
 */
function withParameters(query, changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value || value === 0) query.set(name, String(value));
    else query.delete(name);
  }
  return query;
}

/** @param {string} name */
export function linked(name) {
  return new URLSearchParams(location.hash.slice(1)).get(name) ?? "";
}

/**
 * Returns the link to what the page shows, with some changes.
 * @param {Parameters} changes
 */
export function link(changes) {
  const query = withParameters(new URLSearchParams(location.hash.slice(1)), changes);
  return `#${String(query).replaceAll("%2F", "/").replaceAll("%2C", ",")}`;
}

/**
 * Changes the address to fit what the page shows, without a new entry in the history.
 * @param {Parameters} changes
 */
export function noteInLink(changes) {
  if (link(changes) !== (location.hash || "#")) history.replaceState(null, "", link(changes));
}

/** How often the user has gone to another address, by a link, a key or the history. */
let visits = 0;
addEventListener("popstate", () => visits++);

/**
 * Changes the address, as a new entry in the history.
 * @param {Parameters} changes
 */
export function visit(changes) {
  visits++;
  history.pushState(null, "", link(changes));
}

/**
 * Returns a `noteInLink` for after a wait. It does nothing once the user has gone elsewhere.
 * @returns {typeof noteInLink}
 */
export function noterForThisVisit() {
  const own = visits;
  return (changes) => {
    if (visits === own) noteInLink(changes);
  };
}

/** Returns the filter and the order of the list of episodes. */
export function listQuery() {
  return { q: linked("q"), sort: linked("sort") };
}
