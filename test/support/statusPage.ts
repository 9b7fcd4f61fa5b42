// Opens the status page in a browser, on real pools or on made-up reports.
import { once } from "node:events"
import { createServer } from "node:http"
import { afterAll, beforeAll, expect, onTestFinished, vi } from "vitest"
import { statusHandler } from "effect-connection-pool/node"
import { chromium } from "playwright-core"
import { pathOf } from "./programs.js"

export const soon = (check) => vi.waitFor(check, { timeout: 30_000, interval: 50 })

export const useBrowser = () => {
  let browser
  beforeAll(async () => void (browser = await chromium.launch({ executablePath: pathOf("chromium") })))
  afterAll(() => browser.close())

  /** `site.instead` may be set to answer the page's requests for data. `prepare` gets the page before it loads. */
  const visit = async (pools, { instead, prepare, ...options } = {}) => {
    const handler = statusHandler(pools, { authorize: (request) => request.url.endsWith("?key=open") })
    const site = { instead }
    const server = createServer((request, response) =>
      ((request.headers.accept === "application/json" && site.instead) || handler)(request, response)
    ).listen(0, "127.0.0.1")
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
    await prepare?.(page)
    await page.goto(url)
    await page.locator("section").first().waitFor()
    const texts = (selector) => page.locator(selector).allTextContents()
    const verdicts = () => texts("header .verdict")
    const clipboard = () => page.evaluate(() => navigator.clipboard.readText())
    /** Presses a Copy button, and gives what it has copied. */
    const copy = async (what, within = "main") => {
      await page.evaluate(() => navigator.clipboard.writeText("nothing"))
      await page
        .locator(within)
        .getByRole("button", { name: `Copy ${what}` })
        .first()
        .click()
      await soon(async () => expect(await clipboard()).not.toBe("nothing"))
      return clipboard()
    }
    return { page, site, url, requests, problems, texts, verdicts, clipboard, copy }
  }

  /** Shows made-up reports. `send` replaces them, and returns once the page has drawn the new ones. */
  const show = async (reports, options = {}) => {
    const answers = (body) => (_, response) => response.end(JSON.stringify(body))
    const visitor = await visit([], { timezoneId: "UTC", ...options, instead: answers(reports) })
    const send = async (next) => {
      // The page asks again only when it has drawn the last answer.
      let asked = 0
      visitor.site.instead = (request, response) => (asked++, answers(next)(request, response))
      await soon(() => expect(asked).toBeGreaterThan(1))
    }
    const refuse = async () => {
      visitor.site.instead = (_, response) => response.writeHead(502).end()
      await visitor.page.locator("#trouble span").waitFor()
    }
    return { ...visitor, send, refuse }
  }
  return { visit, show }
}

/** The present of made-up reports. It is long past, so that the page always names its day. */
export const NOON = Date.UTC(2024, 2, 5, 12)

export const sample = (at, millis, fields = {}) => ({
  at,
  millis,
  total: 10,
  active: 5,
  pending: 1,
  borrows: 40,
  timeouts: 0,
  refusals: 0,
  mostTimeouts: 0,
  mostRefusals: 0,
  meanWaitMillis: 0.1,
  longestWaitMillis: 2,
  meanHoldMillis: 4,
  longestHoldMillis: 9,
  ...fields
})

/** `count` samples, each `millis` long, that end at `end`. */
export const samples = (count, millis, end, fieldsAt = () => ({})) =>
  Array.from({ length: count }, (_, index) => end - (count - index) * millis).map((at) =>
    sample(at, millis, fieldsAt(at))
  )

export const holder = (site, fields = {}) => {
  const loan = { heldMillis: 2_000, queryMillis: 1_900, waitsForAnother: false, ...fields }
  return { site, count: 1, ...loan, loans: [loan] }
}

export const incident = (id, fields = {}) => ({
  id,
  startedAt: NOON - 50_000,
  endedAt: NOON - 20_000,
  verdict: "slow-queries",
  message: "Queries are slow.",
  holders: [],
  timeouts: 3,
  refusals: 2,
  abandoned: 1,
  ...fields
})

export const report = ({
  name = "shop",
  instance = "web-1 (ab12)",
  now = NOON,
  stats,
  diagnosis,
  ...history
} = {}) => ({
  instance,
  now,
  stats: {
    name,
    active: 1,
    idle: 9,
    pending: 0,
    checking: 0,
    connecting: 0,
    maxSize: 10,
    borrows: 900,
    timeouts: 7,
    refusals: 4,
    leaks: 0,
    ...stats
  },
  diagnosis: {
    verdict: "healthy",
    message: "Nobody is kept waiting.",
    holders: [],
    sizing: { advice: "maxSize is 10." },
    ...diagnosis
  },
  history: { samples: samples(60, 1_000, now), incidents: [], ...history }
})

const blocker = {
  pid: 41,
  applicationName: "shop@web-2",
  client: "10.0.0.7",
  statement: "UPDATE stock SET n = ?",
  idleMillis: 12_000
}

/** A migration and an update wait for an idle transaction, and reads queue behind the migration. */
export const lockWait = {
  verdict: "lock-wait",
  message: "Statements wait for a lock.",
  holders: [
    holder("src/cart.ts:8:3", { count: 9, statement: "SELECT * FROM stock", statements: 2, waitsForLock: true })
  ],
  blocker,
  lockChain: [
    { ...blocker, count: 1 },
    {
      pid: 42,
      waitsFor: 41,
      count: 1,
      applicationName: "<b>migrate</b>",
      statement: "ALTER TABLE stock ADD note text"
    },
    { pid: 43, waitsFor: 41, count: 1 },
    { pid: 44, waitsFor: 42, count: 9, site: "src/cart.ts:8:3", statement: "SELECT * FROM stock" }
  ]
}
