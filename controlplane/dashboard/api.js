// The API, with the keys that this tab has been given. They are never put in a cookie or a URL.

export const keys = {
  get: (name) => sessionStorage.getItem(`ramet-${name}`),
  set: (name, value) => sessionStorage.setItem(`ramet-${name}`, value.trim()),
  forget: (name) => sessionStorage.removeItem(`ramet-${name}`),
};

export class Refused extends Error {
  constructor(status, message) {
    super(message.replace(/ \[\w+:\w+\]$/, ""));
    this.status = status;
  }
}

async function request(path, query, name) {
  if (!/^[!-~]+$/.test(keys.get(name))) throw new Refused(401, "That is not a key.");
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  const headers = { [name === "admin" ? "x-admin-token" : "x-api-key"]: keys.get(name) };
  const response = await fetch(`${path}?${new URLSearchParams(given)}`, { headers, cache: "no-store" });
  if (response.ok) return response;
  const failure = await response.json().catch(() => ({}));
  throw new Refused(response.status, failure.message ?? `Ramet answered ${response.status}.`);
}

export const own = (...parts) => `/ramet/v1/${parts.map(encodeURIComponent).join("/")}`;

export async function get(path, query = {}, name = "key") {
  return (await request(path, query, name)).json();
}

export async function page(path, query) {
  const response = await request(path, query, "key");
  return { items: await response.json(), next: response.headers.get("x-next-token") };
}
