import { once } from "node:events"
import { createServer } from "node:http"
import { afterAll, beforeAll, expect, it, onTestFinished, vi } from "vitest"
import { statusHandler } from "effect-connection-pool/node"
import { chromium } from "playwright-core"
import { here } from "../support/logs.js"
import { pathOf } from "../support/programs.js"
import { usePgPools } from "../support/promisePools.js"

const { open } = usePgPools()
let browser
beforeAll(async () => void (browser = await chromium.launch({ executablePath: pathOf("chromium") })))
afterAll(() => browser.close())

const soon = (check) => vi.waitFor(check, { timeout: 30_000, interval: 100 })

/** Opens the page. `site.instead` may be set to answer its requests for data. */
const visit = async (pools, options = {}) => {
  const handler = statusHandler(pools, { authorize: (request) => request.url.endsWith("?key=open") })
  const site = { instead: undefined }
  const server = createServer((request, response) => (site.instead ?? handler)(request, response)).listen(
    0,
    "127.0.0.1"
  )
  await once(server, "listening")
  const url = `http://127.0.0.1:${server.address().port}/pool?key=open`
  const context = await browser.newContext({
    permissions: ["clipboard-read", "clipboard-write"],
    locale: "en-GB",
    ...options
  })
  onTestFinished(async () => (await context.close(), server.closeAllConnections(), void server.close()))
  const page = await context.newPage()
  const [requests, problems] = [new Set(), []]
  page.on("request", (request) => requests.add(request.url()))
  page.on("console", (message) => problems.push(message.text())).on("pageerror", (error) => problems.push(error))
  await page.goto(url)
  await page.locator("section").first().waitFor()
  const texts = (selector) => page.locator(selector).allTextContents()
  const verdicts = () => texts("header .verdict")
  return { page, site, url, requests, problems, texts, verdicts }
}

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
  const { page, texts, url, requests, problems } = await visit(pool)
  expect(await texts(".incident")).toEqual([
    expect.stringMatching(/so far.*Incident 2/),
    expect.stringMatching(/^\d\d:\d\d:\d\d to \d\d:\d\d:\d\dslow-queries3 timed out, 0 refused/)
  ])

  await page.locator(".incident").last().click()
  const shown = await texts(".details code")
  const [site, statement] = [shown[0], shown.at(-1)]
  expect([site, statement]).toEqual([expect.stringContaining(line), "SELECT pg_sleep(?), ?"])
  for (const [what, text] of [
    ["line", site],
    ["statement", statement]
  ]) {
    await page
      .locator(".details")
      .getByRole("button", { name: `Copy ${what}` })
      .click()
    await soon(async () => expect(await page.evaluate(() => navigator.clipboard.readText())).toBe(text))
  }

  const plot = page.locator("figure").last()
  const caption = () => plot.locator("figcaption").textContent()
  await plot.press("Home")
  const readings = [await caption()]
  for (let step = 0; step < 6; step++) readings.push(await plot.press("ArrowRight").then(caption))
  expect(readings.join("\n")).toMatch(/\d\d:\d\d:\d\drefusals 0timeouts [1-3]/)
  // The range begins before the pool did.
  await plot.locator(".u-over").hover({ position: { x: 2, y: 20 } })
  expect(await caption()).toContain("timeouts –")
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

it.each(["light", "dark"])("fits 390 px with long names, and has AA contrast, in %s", async (colorScheme) => {
  const [busy, quiet] = [open({ name: "x".repeat(200), ...patient }), open()]
  await jam(busy, `SELECT pg_sleep(60) AS ${"y".repeat(250)}`)
  const { page, site, verdicts } = await visit([busy, quiet], { colorScheme, viewport: { width: 390, height: 800 } })
  await page.locator(".incident").click()
  const measure = () =>
    page.evaluate(() => {
      const luminance = (colour) =>
        colour
          .match(/[\d.]+/g)
          .slice(0, 3)
          .map((part) => (part / 255 <= 0.04045 ? part / 255 / 12.92 : ((part / 255 + 0.055) / 1.055) ** 2.4))
          .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0)
      const behind = (element) => {
        const { backgroundColor } = getComputedStyle(element)
        return backgroundColor === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : backgroundColor
      }
      const hasText = ({ childNodes }) => [...childNodes].some((node) => node.nodeType === Node.TEXT_NODE)
      const ratios = [...document.querySelectorAll("main *")].filter(hasText).map((element) => {
        const [low, high] = [getComputedStyle(element).color, behind(element)].map(luminance).sort((a, b) => a - b)
        return (high + 0.05) / (low + 0.05)
      })
      return [document.documentElement.scrollWidth <= 390, Math.min(...ratios) >= 4.5]
    })
  expect(await measure()).toEqual([true, true])
  site.instead = (_, response) => response.writeHead(403).end()
  await soon(async () => expect(await verdicts()).toEqual(["unknown", "unknown"]))
  expect(await measure()).toEqual([true, true])
})

it("names the lanes, as text", async () => {
  const pool = open({ max: 3, lanes: { web: { reserve: 1 } }, ...patient })
  const name = "<img src=x>tenant-7"
  const clients = await Promise.all([1, 2].map(() => pool.withLane(name).connect()))
  const { texts, problems } = await visit(pool)
  expect(await texts(".lane")).toEqual([`${name} holds 2 of 3 `, "web holds 0 of 3 reserve 1"])
  expect([await texts(".holder p.soft"), problems]).toEqual([[expect.stringContaining(`lane ${name}`)], []])
  for (const client of clients) client.release()
})
