"use strict";
// Every page works without this script. It adds the choice of theme, keeps pages up to date, and helps with forms.

const REFRESH_MS = 3000;
const PATIENCE_MS = 15000;
// How long after the pointer moved over a control the page holds still.
const AIMING_MS = 1500;
const TYPING_MS = 300;
const root = document.documentElement;

function setUpTheme(button) {
  const dark = () => (root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);
  const label = () => (button.textContent = dark() ? "Light theme" : "Dark theme");
  button.addEventListener("click", () => {
    root.dataset.theme = dark() ? "light" : "dark";
    label();
    localStorage.setItem("oarlock-theme", root.dataset.theme);
  });
  label();
  button.hidden = false;
}

// Changes only what differs, so that focus, selections, scrolling and half-filled forms survive.
function patch(shown, fresh) {
  if (shown.nodeName !== fresh.nodeName || identity(shown) !== identity(fresh)) return shown.replaceWith(fresh);
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.hasAttribute("data-keep") || shown.isEqualNode(fresh)) return;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const wanted = [...fresh.childNodes];
  const wantedIds = new Set(wanted.map(idOf));
  for (const child of [...shown.children]) if (idOf(child) && !wantedIds.has(idOf(child))) child.remove();
  const known = new Map([...shown.children].filter(idOf).map((child) => [idOf(child), child]));
  wanted.forEach((child, position) => {
    const present = shown.childNodes[position] ?? null;
    const counterpart = idOf(child) ? known.get(idOf(child)) : present && !idOf(present) && present;
    if (!counterpart || counterpart !== present) shown.insertBefore(counterpart || child, present);
    if (counterpart) patch(counterpart, child);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

const idOf = (node) => node.getAttribute?.("id") ?? null;

// A focused control must not quietly become one that does something else, or does it to something else.
function identity(node) {
  if (node.nodeName === "A") return node.getAttribute("href");
  if (node.nodeName !== "FORM") return idOf(node);
  const fields = [...node.querySelectorAll("input[type=hidden]")].filter(({ name }) => !["form_id", "shown_at"].includes(name));
  return JSON.stringify([node.getAttribute("action"), ...fields.map(({ name, value }) => [name, value])]);
}

// A button must not move from under a click, nor a form change while it is being sent.
let aimedAt = -Infinity;
let isSending = false;
const isBusy = () => isSending || performance.now() - aimedAt < AIMING_MS;
for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, ({ target }) => {
    if (target.closest?.("#page form button")) aimedAt = performance.now();
  });
}

async function fetchPage(address) {
  const options = { headers: { "Oarlock-Refresh": "1" }, redirect: "manual", signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch(address, options).catch(() => null);
  if (!response) throw new Error("The server does not answer.");
  if (response.type === "opaqueredirect") throw new Error("Your session has ended. Reload to sign in.");
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.ok) return page.getElementById("page");
  throw new Error(page.querySelector("[role=alert]:not([hidden])")?.textContent ?? `The server answered ${response.status}.`);
}

function keepUpToDate(page, button, warning) {
  let updatedAt = new Date();
  let live = true;
  button.hidden = false;
  button.addEventListener("click", () => {
    live = !live;
    button.setAttribute("aria-pressed", live);
    button.textContent = live ? "Live" : "Paused";
  });
  async function refresh() {
    if (live && !document.hidden) {
      try {
        const fresh = await fetchPage(location.href);
        if (fresh?.dataset.viewer !== page.dataset.viewer) throw new Error("This browser has since signed in as someone else. Reload to go on as them.");
        while (isBusy()) await new Promise((resolve) => setTimeout(resolve, 100));
        patch(page, fresh);
        updatedAt = new Date();
        warning.hidden = true;
      } catch (error) {
        warning.textContent = `${error.message} This page shows how things were at ${updatedAt.toLocaleTimeString()}.`;
        warning.hidden = false;
      }
    }
    if (page.hasAttribute("data-live")) setTimeout(refresh, REFRESH_MS);
  }
  setTimeout(refresh, REFRESH_MS);
}

// One search is bounded. This goes on from one to the next, until something is found or nothing is left.
async function keepSearching(link) {
  for (let page = await fetchPage(link.href); !page.querySelector("tbody tr"); page = await fetchPage(link.href)) {
    const further = page.querySelector("a[data-search]");
    if (!further) break;
    link.href = further.getAttribute("href");
    link.textContent = `Searching below #${new URL(link.href).searchParams.get("before")}…`;
  }
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-search]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  keepSearching(link).finally(() => location.assign(link.href));
});

function setUpSelection(form) {
  const [all, label] = ["select-all", "selected"].map((id) => document.getElementById(id));
  const boxes = [...document.querySelectorAll("[form=selection]")];
  function update({ target } = {}) {
    if (target === all) for (const box of boxes) box.checked = all.checked;
    const count = boxes.filter((box) => box.checked).length;
    all.checked = count > 0 && count === boxes.length;
    all.indeterminate = count > 0 && !all.checked;
    label.textContent = `${count} selected`;
    for (const button of form.querySelectorAll("button")) button.hidden = !count;
    // So that a button for all the matches is not taken for one about the selection.
    document.getElementById("matching")?.toggleAttribute("hidden", count > 0);
  }
  all.parentElement.hidden = false;
  document.addEventListener("change", update);
  addEventListener("pageshow", () => update());
  update();
}

function setUpPreview(form) {
  let timer, asked;
  async function update() {
    const fields = new URLSearchParams(["rule", "tz", "until"].map((name) => [name, form.elements[name].value]));
    const address = (asked = `${form.dataset.preview}?${fields}`);
    const page = await fetchPage(address).catch(() => null);
    if (address !== asked) return;
    if (page) patch(form.querySelector("#preview"), page.querySelector("#preview"));
    else form.querySelector("#preview").textContent = "No preview is available.";
  }
  form.addEventListener("input", ({ target }) => {
    if (!["rule", "tz", "until"].includes(target.name)) return;
    clearTimeout(timer);
    timer = setTimeout(update, TYPING_MS);
  });
}

function closeConfirmations(except) {
  for (const open of document.querySelectorAll(".sure[open]")) {
    if (open.contains(except)) continue;
    if (open.contains(document.activeElement)) open.querySelector("summary").focus();
    open.open = false;
  }
}

document.addEventListener("keydown", ({ key }) => key === "Escape" && closeConfirmations(null));
document.addEventListener("click", ({ target }) => closeConfirmations(target));

// The server would take the form only once too, but would answer the second click with a warning.
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (isSending) return event.preventDefault();
  isSending = true;
  setTimeout(() => (isSending = false), 2000);
});

document.addEventListener("DOMContentLoaded", () => {
  const [theme, page, live, stale, selection] = ["theme", "page", "live", "stale", "selection"].map((id) => document.getElementById(id));
  if (theme) setUpTheme(theme);
  if (live) keepUpToDate(page, live, stale);
  if (selection) setUpSelection(selection);
  document.querySelectorAll("[data-preview]").forEach(setUpPreview);
  // On a phone the sections are one row that scrolls.
  const current = document.querySelector(".side [aria-current]");
  if (current) current.parentElement.scrollLeft = current.offsetLeft - innerWidth / 2 + current.offsetWidth / 2;
  // On a phone the filters would push the list off the screen.
  if (matchMedia("(max-width: 700px)").matches) document.querySelector(".filtering")?.removeAttribute("open");
});

// Blank filters stay out of the address.
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.method === "get") for (const [name, value] of [...formData]) if (!value) formData.delete(name);
}, true);

// Before the first paint, so that the other theme does not flash.
const chosenTheme = localStorage.getItem("oarlock-theme");
if (chosenTheme) root.dataset.theme = chosenTheme;
