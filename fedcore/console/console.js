// Keeps a live page up to date. It asks for the same address again, and swaps in each part that has changed.
// Every page also works without it.
"use strict";

const EVERY = 700; // milliseconds
const sent = new Map(); // each live part's HTML, as the server last gave it
let tag = "";

function swapIn(fresh) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const html = fresh.getElementById(part.id)?.innerHTML;
    if (html === undefined || html === sent.get(part.id)) continue;
    const focused = part.contains(document.activeElement) ? document.activeElement : null;
    if (focused?.matches("select")) continue; // it may be open
    part.innerHTML = html;
    sent.set(part.id, html);
    if (focused) (document.getElementById(focused.id) ?? part).focus({ preventScroll: true });
  }
}

function warn(text) {
  const part = document.getElementById("trouble");
  if (part.textContent === text) return;
  part.replaceChildren(Object.assign(document.createElement("p"), { className: "note warning", textContent: text }));
  sent.delete(part.id);
  tag = "";
}

async function refresh() {
  try {
    const response = await fetch(location.href, { headers: { "If-None-Match": tag } });
    if (response.status === 200) {
      tag = response.headers.get("ETag") ?? "";
      swapIn(new DOMParser().parseFromString(await response.text(), "text/html"));
    } else if (response.status !== 304) {
      return location.reload(); // the page that comes says what is wrong
    }
  } catch {
    warn("The console does not answer, so this page is no longer live.");
  }
  setTimeout(refreshIfSeen, EVERY);
}

function refreshIfSeen() {
  if (document.hidden) document.addEventListener("visibilitychange", refreshIfSeen, { once: true });
  else refresh();
}

const address = new URL(location.href);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token"); // a cookie has it by now
  history.replaceState(null, "", address);
}

if (document.querySelector("main [data-live]")) {
  for (const part of document.querySelectorAll("[data-live]")) sent.set(part.id, part.innerHTML);
  setTimeout(refreshIfSeen, EVERY);
}

for (const form of document.querySelectorAll("form[data-slow]")) {
  form.addEventListener("submit", () => (form.querySelector("output").textContent = form.dataset.slow));
}
