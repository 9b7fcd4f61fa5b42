// The status page on real pools.
import { expect, it, onTestFinished } from "vitest"
import { here } from "../support/logs.js"
import { usePgPools } from "../support/promisePools.js"
import { soon, useBrowser } from "../support/statusPage.js"

const { open } = usePgPools()
const { visit } = useBrowser()

/** Fills a pool of one with a slow statement until `stop`, and has three callers time out. */
const jam = async (pool, statement = "SELECT pg_sleep(60), 'secret'") => {
  await pool.resize({ maxSize: 1 })
  await pool.query("SELECT 1")
  const line = here(1)
  const client = await pool.connect()
  client.query(statement).catch(() => {})
  await Promise.allSettled([1, 2, 3].map(() => pool.query("SELECT 1")))
  let isOut = true
  const stop = () => {
    if (isOut) client.release(true)
    isOut = false
  }
  onTestFinished(stop)
  return { line, stop }
}
const patient = { connectionTimeoutMillis: 1_200, closeTimeout: 0 }

it("opens on what has happened: the incidents, their lines and statements, and the plots", async () => {
  const pool = open({ name: "shop", ...patient })
  const { line, stop } = await jam(pool)
  stop()
  await soon(async () => expect((await pool.history()).incidents[0].endedAt).toBeDefined())
  ;(await jam(pool, "SELECT pg_sleep(60) AS second")).stop()
  const { page, texts, url, requests, problems, copy } = await visit(pool)
  expect(await texts(".incident")).toEqual([
    expect.stringMatching(/In incident 2/),
    expect.stringMatching(/^\d\d:\d\d:\d\d to \d\d:\d\d:\d\dslow-queriesIn incident 1: 3 timed out, 0 refused/)
  ])

  await page.locator(".incident").last().click()
  const shown = await texts(".details code")
  const [site, statement] = [shown[0], shown.at(-1)]
  expect([site, statement]).toEqual([expect.stringContaining(line), "SELECT pg_sleep(?), ?"])
  expect([await copy("line", ".details"), await copy("statement", ".details")]).toEqual([site, statement])
  const report = await copy("report")
  expect(report).toMatch(/^Incident 1 of pool "shop" on .*: slow-queries\n/)
  for (const part of [site, `ran: ${statement}`]) expect(report).toContain(part)

  const plot = page.locator("figure").last()
  const caption = () => plot.locator("figcaption").textContent()
  await plot.press("Home")
  const readings = [await caption()]
  do readings.push(await plot.press("ArrowRight").then(caption))
  while (await plot.locator(".cursor").isVisible())
  expect(readings.join("\n")).toMatch(/refused 0timed out [1-3]\d\d:\d\d:\d\d/)
  // The range begins before the pool did.
  await plot.locator(".u-over").hover({ position: { x: 2, y: 20 } })
  expect(await caption()).toContain("timed out –")
  expect([[...requests], problems]).toEqual([[url], []])
})

it("puts the worst pool first and in the title, shows markup as text, and updates under a selection", async () => {
  const name = '</script><img src=x onerror="document.title=1">'
  const [quiet, busy] = [open({ name: "quiet", ...patient }), open({ name, ...patient })]
  const { page, texts, verdicts } = await visit([quiet, busy])
  expect([await texts("h2"), await page.title()]).toEqual([["quiet", name], "healthy: quiet · Connection pools"])
  const select = (locator) => locator.evaluate((element) => getSelection().selectAllChildren(element))
  const selected = () => page.evaluate(() => getSelection().toString())

  await select(page.locator("h2").last())
  const { stop } = await jam(busy, 'SELECT pg_sleep(60) AS "<b>bold</b>"')
  await soon(async () => expect(await verdicts()).toEqual(["slow-queries", "healthy"]))
  expect([await selected(), await page.title(), await texts("img, b")]).toEqual([
    name,
    `slow-queries: ${name} · Connection pools`,
    []
  ])

  await select(page.locator(".holder code").last())
  stop()
  await busy.end()
  await soon(async () => expect(await verdicts()).toEqual(["closed", "healthy"]))
  expect([await selected(), await page.locator("li.gone").count()]).toEqual(['SELECT pg_sleep(?) AS "<b>bold</b>"', 1])
  await page.evaluate(() => getSelection().empty())
  await soon(async () => expect(await page.locator(".holder").count()).toBe(0))
})

it("stops looking healthy when anything but the pool answers, and says how old its figures are", async () => {
  const { page, site, url, texts, verdicts } = await visit(open({ name: "shop" }))
  const [report] = await (await fetch(url, { headers: { accept: "application/json" } })).json()
  const sends = (status, body, headers) => (_, response) => response.writeHead(status, headers).end(body)
  const anotherInstance = sends(200, JSON.stringify([{ ...report, instance: "web-2" }]))
  const cases = [
    [sends(403), /Access is refused/],
    [sends(200, "<h1>Log in</h1>"), /Something else has answered.*log in/],
    [sends(302, "", { location: "/login" }), /sends this page elsewhere/],
    [sends(200, '[{ "stats": {} }]'), /Something else has answered/],
    [sends(502), /HTTP 502/],
    [() => {}, /does not answer/],
    [anotherInstance, /Another instance, web-2, is answering/]
  ]
  for (const [answer, words] of cases) {
    site.instead = answer
    await soon(async () => expect((await texts("#trouble"))[0]).toMatch(words))
    expect([await verdicts(), await page.title()]).toEqual([["unknown"], "not updating · Connection pools"])
    expect((await texts("#trouble"))[0]).toMatch(/These figures are \d+ s old/)
    if (answer === anotherInstance) break
    site.instead = undefined
    await soon(async () => expect([await verdicts(), await texts("#trouble")]).toEqual([["healthy"], [""]]))
  }
  await soon(async () => expect((await texts("h1"))[0]).toContain("web-2, which has taken the place of"))
}, 120_000)

it("gives the present figures, and names the lanes as text", async () => {
  const pool = open({ max: 3, lanes: { web: { reserve: 1 } }, ...patient })
  const name = "<img src=x>tenant-7"
  const clients = await Promise.all([1, 2].map(() => pool.withLane(name).connect()))
  const { texts, problems } = await visit(pool)
  expect(await texts(".figures")).toEqual([expect.stringMatching(/^Now:2 of 3 in use[01] idle0 waiting$/)])
  expect(await texts(".lane")).toEqual([`${name} holds 2 of 3 `, "web holds 0 of 3 reserve 1"])
  expect([await texts(".holder p.soft"), problems]).toEqual([[expect.stringContaining(`lane ${name}`)], []])
  for (const client of clients) client.release()
})
