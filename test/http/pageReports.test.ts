// The status page on made-up reports, which can hold any past and any verdict at once.
import { describe, expect, it } from "vitest"
import { holder, incident, lockWait, NOON, report, sample, samples, soon, useBrowser } from "../support/statusPage.js"

const { show } = useBrowser()
const PHONE = { width: 390, height: 700 }

describe("the present", () => {
  it("gives figures beside the verdict, says what the others are, and advises once", async () => {
    const sizing = { advice: "Holds of 5 ms would fit." }
    const queueing = { verdict: "undersized", message: `Callers queue. ${sizing.advice}`, sizing }
    const stats = { active: 8, idle: 0, pending: 6, connecting: 2 }
    const quiet = { timeouts: 0, refusals: 0, abandoned: 0 }
    const incidents = [incident(1, { ...quiet, verdict: "leak" }), incident(2, { ...quiet, verdict: "undersized" })]
    const { texts } = await show([report({ diagnosis: { sizing } }), report({ stats, diagnosis: queueing, incidents })])
    expect(await texts(".figures")).toEqual([
      "Now:8 of 10 in use0 idle2 connecting6 waiting",
      "Now:1 of 10 in use9 idle0 waiting"
    ])
    expect((await texts("section")).map((text) => text.split(sizing.advice).length - 1)).toEqual([1, 1])
    expect((await texts("figcaption"))[0]).toMatch(/^Peak .*open 10in use 5waiting 1/)
    expect((await texts(".totals"))[0]).toBe("Since the pool started: 900 borrows, 7 timed out, 4 refused, 0 leaks.")
    expect(await texts(".incident .soft")).toEqual([
      "In incident 2: callers were kept waiting, but none was turned away",
      "In incident 1: a connection had leaked, but no caller was turned away"
    ])
  })

  it("ranks a recovering pool between the troubled and the healthy, and dates its holders", async () => {
    const incidents = [incident(1, { endedAt: undefined })]
    const calm = [
      report({ name: "well" }),
      report({ name: "mending", diagnosis: { ...lockWait, recovering: true, ageMillis: 3_000 }, incidents }),
      report({ name: "mended", diagnosis: { recovering: true, holders: lockWait.holders } })
    ]
    const { page, texts, verdicts, send } = await show(calm)
    expect(await page.title()).toBe("recovering: mending · Connection pools")
    expect((await texts("h3")).filter((text) => !/incidents/i.test(text))).toEqual([
      "Lock chain at the last bad moment",
      "Holders at the last bad moment",
      "Holders now",
      "No holders now"
    ])
    expect(await texts(".incident .verdict.past")).toEqual(["slow-queries"])
    await send([
      ...calm,
      ...["full", "many-statements", "lock-wait"].map((verdict) => report({ diagnosis: { verdict } }))
    ])
    expect(await verdicts()).toEqual(["many-statements", "lock-wait", "full", "recovering", "recovering", "healthy"])
    const colours = await page
      .locator("header .verdict")
      .evaluateAll((all) => all.map((it) => getComputedStyle(it).backgroundColor))
    expect(new Set(colours).size).toBe(3)
  })

  it("draws a lock chain from its root, and says what holders repeat and wait for", async () => {
    const loop = holder("src/loop.ts:1:1", {
      statements: 3_000,
      statement: "SELECT $1",
      repeatedStatement: "SELECT $1"
    })
    const { page, texts, copy, send } = await show([
      report({ diagnosis: { ...lockWait, holders: [...lockWait.holders, loop] } })
    ])
    expect(await copy("lock chain")).toBe(
      [
        "- pid 41 is the blocker · shop@web-2 · from 10.0.0.7 · idle for 12 s",
        "  last ran: UPDATE stock SET n = ?",
        "  - pid 42 waits for 41 · <b>migrate</b>",
        "    runs: ALTER TABLE stock ADD note text",
        "    - pid 44 and 8 more wait for 42 · src/cart.ts:8:3",
        "      runs: SELECT * FROM stock",
        "  - pid 43 waits for 41"
      ].join("\n")
    )
    const lefts = await page.locator(".session").evaluateAll((all) => all.map((it) => it.offsetLeft))
    expect(lefts.map((left) => [...new Set(lefts)].sort((a, b) => a - b).indexOf(left))).toEqual([0, 1, 2, 1])
    expect([await copy("pid"), await copy("application name"), await texts("b")]).toEqual(["41", "shop@web-2", []])
    expect(await texts(".holder")).toEqual([
      expect.stringContaining("2 statements · waits for a lock"),
      expect.stringMatching(/3000 statementsrepeats SELECT \$1Copy$/)
    ])
    await send([report({ diagnosis: { ...lockWait, lockChain: undefined } })])
    expect(await texts(".session strong")).toEqual(["pid 41 is the blocker"])
  })

  it.each([
    ["a holder", ".holder", "line", "src/cart.ts:8:3"],
    ["a lock chain", ".lock-chain", "pid", "41"]
  ])(
    "keeps the Copy button of %s that has gone, while it has the focus or the pointer",
    async (_, part, what, text) => {
      const { page, send, clipboard } = await show([report({ diagnosis: lockWait })])
      const button = page.locator(part).getByRole("button", { name: `Copy ${what}` })
      await button.focus()
      await send([report()])
      await page.keyboard.press("Enter")
      await soon(async () => expect(await clipboard()).toBe(text))
      await button.hover()
      await button.blur()
      await send([report()])
      expect(await page.locator(`${part}.gone`).count()).toBe(1)
      await page.mouse.move(0, 0)
      await page.locator(part).waitFor({ state: "detached" })
    }
  )
})

describe("an incident", () => {
  const incidents = [incident(1), incident(2, lockWait), incident(3, { endedAt: undefined })]
  const fragment = "#instance=web-1+%28ab12%29&pool=shop&incident="

  it("has a report in the past tense, with the time zone and without the token", async () => {
    const { page, url, copy, texts } = await show([report({ incidents })], { timezoneId: "Asia/Kolkata" })
    await page.locator(".incident").nth(1).click()
    const link = `${url.replace("?key=open", "")}${fragment}2`
    expect((await copy("report")).split("\n")).toEqual([
      'Incident 2 of pool "shop" on web-1 (ab12): lock-wait',
      "Started: 5 Mar 2024, 17:29:10 GMT+5:30",
      "Ended: 5 Mar 2024, 17:29:40 GMT+5:30, after 30 s",
      "In this incident: 3 timed out, 2 refused, 1 gave up",
      'At its worst moment, the pool said: "Statements wait for a lock."',
      "Blocker at that moment: pid 41 · shop@web-2 · from 10.0.0.7 · idle for 12 s",
      "  last ran: UPDATE stock SET n = ?",
      "Holders at that moment:",
      "- src/cart.ts:8:3: 9 loans, the oldest for 2 s · 1.9 s of it in queries · 2 statements · waited for a lock",
      "  ran: SELECT * FROM stock",
      `Link (add your own query string before the #): ${link}`
    ])
    expect(await copy("link")).toBe(link)
    expect((await texts(".details .session strong"))[0]).toBe("pid 41 was the blocker")
    expect(await texts(".incident .verdict:not(.past)")).toEqual(["slow-queries"])
  })

  it("has a short report however much it holds, which a page without TLS can copy too", async () => {
    const holders = [1, 2, 3, 4, 5].map((line) => holder(`a.ts:${line}`, { statement: `SELECT\n${"x".repeat(900)}` }))
    const prepare = (page) =>
      page.addInitScript(() => Object.defineProperty(window, "isSecureContext", { value: false }))
    const { page, copy } = await show([report({ incidents: [incident(1, { holders, endedAt: undefined })] })], {
      prepare
    })
    await page.locator(".incident").click()
    const text = await copy("report")
    expect(text).toMatch(/\nStill open at: 5 Mar 2024, 12:00:00 GMT(\+0)?, after 50 s\n/)
    expect(text).toMatch(/\n- a\.ts:3: .*\n {2}ran: SELECT x{193}…\n- and 2 more\nLink/)
  })

  it("has a link that outlasts a reload, follows Back, and tells two pools of one name apart", async () => {
    const { page, url, texts } = await show([report({ incidents }), report({ incidents })], { viewport: PHONE })
    const chosen = () =>
      page.locator(".incident").evaluateAll((all) => all.findIndex((it) => it.ariaExpanded === "true"))
    await page.locator(".incident").nth(1).click()
    expect(page.url()).toBe(`${url}${fragment}2`)
    await page.locator(".incident").nth(5).click()
    const second = page.url()
    await page.reload()
    await soon(async () => expect(await chosen()).toBe(5))
    for (const index of [1, -1]) {
      await page.goBack()
      await soon(async () => expect(await chosen()).toBe(index))
    }
    await page.goto("about:blank")
    await page.goto(second)
    await soon(async () => {
      const { y, height } = await page.locator(".details").boundingBox()
      expect([y > 0, y + height <= PHONE.height, await texts("#lost-link")]).toEqual([true, true, [""]])
    })
  })

  it("that cannot be shown is explained, and is shown as soon as its instance answers", async () => {
    const { page, url, texts, send } = await show([report({ incidents })])
    for (const [link, words] of [
      [`${fragment}9`, /incident 9 of pool "shop", which is gone/],
      [`${fragment.replace("shop", "other")}1`, /no such pool/],
      ["#instance=web-2&pool=shop&incident=1", /on web-2, but another instance, web-1 \(ab12\), is answering/]
    ]) {
      await page.goto(url + link)
      await soon(async () => expect((await texts("#lost-link"))[0]).toMatch(words))
      expect(await texts(".details")).toEqual([])
    }
    await send([report({ instance: "web-2", incidents })])
    expect([await texts("h1, #lost-link"), await page.locator(".details").count()]).toEqual([
      ["Connection pools of web-2", ""],
      1
    ])
  })
})

describe("the plots", () => {
  /** Records the labels and incident bands of each canvas's last drawing. */
  const prepare = (page) =>
    page.addInitScript(() => {
      const spy = (name, record) => {
        const original = CanvasRenderingContext2D.prototype[name]
        CanvasRenderingContext2D.prototype[name] = function (...args) {
          record(this.canvas, ...args)
          return original.apply(this, args)
        }
      }
      spy("clearRect", (canvas) => (canvas.drawn = { labels: [], bands: [] }))
      spy("fillText", (canvas, text) => canvas.drawn.labels.push(text))
      spy("fillRect", (canvas, left, _, width) => canvas.drawn.bands.push([left, width]))
    })
  const drawn = (page) =>
    page
      .locator("canvas")
      .first()
      .evaluate((canvas) => canvas.drawn)
  const pointAt = async (plot, fraction) => {
    const over = plot.locator(".u-over")
    await over.hover({ position: { x: (await over.boundingBox()).width * fraction, y: 20 } })
  }

  it("read peaks, name a merged reading's interval, and let a pointer find a narrow peak", async () => {
    const peak = {
      longestHoldMillis: 15_000,
      longestWaitMillis: 3_000,
      meanHoldMillis: 218,
      timeouts: 9,
      mostTimeouts: 7
    }
    const past = [
      sample(NOON - 3_600_000, 60_000, peak),
      sample(NOON - 3_540_000, 3_420_000),
      ...samples(120, 1_000, NOON, (at) => (at === NOON - 66_000 ? { longestHoldMillis: 800 } : {}))
    ]
    const { page, texts } = await show([report({ samples: past })])
    const [times, turnedAway] = [1, 2].map((index) => page.locator("figure").nth(index))
    await turnedAway.press("Home")
    await pointAt(times, 0.008)
    expect((await texts("figcaption")).slice(1)).toEqual([
      "Longest hold and waithold 15 swait 3 s5 Mar 2024, 11:00:00–11:01:00 · mean hold 218 ms, wait 0.1 ms",
      "Peak callers turned away in a secondrefused 0timed out 75 Mar 2024, 11:00:00–11:01:00"
    ])
    await pointAt(times, 1 - 60 / 3_600)
    expect((await texts("figcaption"))[1]).toMatch(/hold 800 ms.*11:58:\d\d–11:59:\d\d$/)
  })

  it("keep caption and cursor together as time passes, and follow the present after End", async () => {
    const { page, send } = await show([report()])
    const [pointed, keyed, ended] = [0, 1, 2].map((index) => page.locator("figure").nth(index))
    const read = async (plot) => [
      (await plot.locator("time").textContent()).slice(-8),
      await plot
        .locator(".cursor")
        .evaluate((it) => (it.hidden ? "hidden" : Math.round(parseFloat(it.style.left) * 0.6 - 0.5)))
    ]
    await keyed.press("PageUp")
    await pointAt(pointed, 30.5 / 60)
    expect([await read(pointed), await read(keyed)]).toEqual([
      ["11:59:30", 30],
      ["11:59:49", 49]
    ])
    await send([report({ now: NOON + 10_000 })])
    expect([await read(pointed), await read(keyed)]).toEqual([
      ["11:59:40", 30],
      ["11:59:49", 39]
    ])
    await ended.press("Home")
    await ended.press("End")
    await send([report({ now: NOON + 20_000 })])
    expect(await read(ended)).toEqual(["12:00:19", "hidden"])
  })

  it("offer only spans that they can fill, and always have two time labels on a phone", async () => {
    const lengths = [3, 47, 100, 290, 700, 2_000, 5_000, 10_800]
    const reports = lengths.map((seconds) =>
      report({ now: NOON + 7_300, samples: [sample(NOON + 7_300 - seconds * 1_000, seconds * 1_000)] })
    )
    const { page, texts } = await show(reports, { prepare, viewport: { width: 320, height: 700 } })
    const pressed = ["3 s", "47 s", "100 s", "5 min", "12 min", "33 min"].map((length) => `All (${length})`)
    expect(await texts("[aria-pressed=true]")).toEqual([...pressed, "1 hour", "1 hour"])
    expect((await texts(".ranges")).slice(3, 5)).toEqual(["All (5 min)", "5 minAll (12 min)"])
    await page.getByRole("button", { name: "All (3 h)" }).click()
    expect((await texts("[aria-pressed=true]")).at(-1)).toBe("All (3 h)")
    const labels = await page.locator("canvas").evaluateAll((all) => all.map((canvas) => canvas.drawn.labels))
    expect(Math.min(...labels.map((all) => all.filter((text) => text.includes(":")).length))).toBeGreaterThan(1)
  })

  it("stop with the process, under a notice that stays in view", async () => {
    const reports = [report({ diagnosis: lockWait, incidents: [incident(1, { endedAt: undefined })] })]
    const { page, texts, refuse } = await show(reports, { prepare, viewport: PHONE })
    await page.locator(".holder").scrollIntoViewIfNeeded()
    await soon(async () => expect((await page.locator("canvas").first().boundingBox()).width).toBeGreaterThan(300))
    const before = await drawn(page)
    expect(before.bands).toHaveLength(1)
    await refuse()
    expect(await drawn(page)).toEqual(before)
    expect([(await page.locator("#trouble").boundingBox()).y, await page.evaluate(() => scrollY > 300)]).toEqual([
      0,
      true
    ])
    expect((await texts(".incident"))[0]).toContain("still open at 5 Mar 2024, 12:00:00")
    expect((await texts(".figures"))[0]).toMatch(/^\d+ s ago:/)
    expect((await texts("h3")).at(-1)).toMatch(/^Holders \d+ s ago$/)
  })
})

it.each(["light", "dark"])("fits 390 px with long names, and has AA contrast, in %s", async (colorScheme) => {
  const long = "x".repeat(250)
  const lockChain = Array.from({ length: 30 }, (_, pid) => ({
    pid,
    waitsFor: pid ? pid - 1 : undefined,
    count: 1,
    applicationName: long,
    client: long,
    statement: long
  }))
  const diagnosis = { ...lockWait, message: long, lockChain, holders: [holder(long, { repeatedStatement: long })] }
  const reports = [
    report({
      name: long,
      stats: { pending: 12_345, connecting: 1, checking: 1 },
      diagnosis,
      incidents: [incident(1, diagnosis)]
    }),
    report({ diagnosis: { recovering: true } }),
    report()
  ]
  const { page, url, refuse, problems } = await show(reports, { colorScheme, viewport: PHONE })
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
  expect([await measure(), problems]).toEqual([[true, true], []])
  await page.goto(`${url}#instance=${long}&pool=shop&incident=1`)
  await refuse()
  expect(await measure()).toEqual([true, true])
})
