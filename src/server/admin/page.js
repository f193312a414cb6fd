async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(5000) });
    // The style has another nonce, so even parsing it would break the page's policy.
    const html = (await response.text()).replace(/<style[^]*?<\/style>/, "");
    const page = new DOMParser().parseFromString(html, "text/html");
    const [fresh, shown] = [page, document].map(each => each.querySelector("main"));
    document.title = fresh.ownerDocument.title;
    // Someone may be copying an error.
    if (getSelection().isCollapsed) shown.replaceWith(fresh);
    stale.hidden = true;
  } catch {
    stale.hidden = false;
  }
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
