import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, prometheus, Scope, version } from "#support/effect"
import { ConnectionPool } from "effect-connection-pool"
import { advance, borrowId, fakePool, hold, settle } from "../support/fakePool.js"

/** Gives an Effect that scrapes a real exporter, and looks up one pool's series by name and label. */
const scraper = (poolName) =>
  Effect.map(prometheus, (scrape) =>
    Effect.map(scrape, (text) => {
      const ours = text
        .split("\n")
        .filter((line) => line.includes(`db_client_connection_pool_name=${JSON.stringify(poolName)}`))
      // Effect 4's own exporter adds no suffix to a counter.
      const matches = (line, name) =>
        new RegExp(`^db_client_connection_${name.replace("_total", "(_total)?")}{`).test(line)
      return (name, label = "") =>
        Number(
          ours
            .find((line) => matches(line, name) && line.includes(label))
            ?.split(" ")
            .at(-1)
        )
    })
  )

describe("metrics, through the Prometheus export", () => {
  it.scoped("have their units, and keep two pools without a name apart", () =>
    Effect.gen(function* () {
      const scrape = yield* prometheus
      for (const maxSize of [17, 18]) yield* fakePool({ maxSize, minSize: 1 })
      const lines = (yield* scrape).split("\n")
      const sizes = lines.filter((line) => /^db_client_connection_max{.* 1[78]$/.test(line))
      expect(sizes).toEqual(Array(2).fill(expect.stringMatching(/pool_name="default(-\d+)?"/)))
      // Effect 4 gives the unit to OTLP, and leaves it out of Prometheus's labels.
      const units = [sizes[0], lines.find((line) => line.startsWith("db_client_connection_pending"))].map(
        (line) => /unit="(.*?)"/.exec(line)?.[1]
      )
      expect(units).toEqual(version === 3 ? ["{connection}", "{request}"] : [undefined, undefined])
    })
  )

  it.scoped("have series for configured lanes alone, which add up to the pool's figures", () =>
    Effect.gen(function* () {
      const scrape = yield* scraper("laned")
      const { pool } = yield* fakePool({ name: "laned", closeTimeout: 0, lanes: { reports: { max: 2 } } })
      for (const lane of ["reports", "reports", "reports", "tenant-7"]) yield* ConnectionPool.withLane(hold(pool), lane)
      const ofReports = 'pool_lane="reports"'
      expect((yield* scrape)("pending_requests", ofReports)).toBe(1)
      yield* advance(3_000)
      const value = yield* scrape
      const series = ["count", "pending_requests", "timeouts_total", "wait_time_count"]
      expect(series.map((name) => value(name, ofReports))).toEqual([2, 0, 1, 2])
      expect([value("count", 'state="used"'), value("count", "tenant-7")]).toEqual([1, NaN])
    })
  )

  it.scoped("arrive under OpenTelemetry's names, with the pool's name as text", () =>
    Effect.gen(function* () {
      const name = 'or"ders\n} 1'
      const scrape = yield* scraper(name)
      const { pool } = yield* fakePool({
        name,
        maxSize: 2,
        minSize: 1,
        maxWait: 1,
        leakTimeout: "2 seconds",
        maxUses: 1
      })
      const [first] = [yield* hold(pool), yield* hold(pool), yield* hold(pool)]
      yield* Effect.all([
        Effect.flip(borrowId(pool)),
        advance("3 seconds"),
        hold(pool),
        advance(500),
        first.release,
        hold(pool)
      ])
      const value = yield* scrape
      const expected = {
        max: 2,
        idle_min: 1,
        pending_requests: 1,
        timeouts_total: 1,
        refusals_total: 1,
        leaks_total: 2,
        wait_time_count: 3,
        wait_time_sum: 0.5,
        use_time_sum: 3.5,
        create_time_count: 3
      }
      expect(Object.fromEntries(Object.keys(expected).map((metric) => [metric, value(metric)]))).toEqual(expected)
      expect([value("count", '"used"'), value("count", '"idle"'), value("closes_total", '"uses"')]).toEqual([2, 0, 1])
      expect([value("use_time_bucket", 'le="1"'), value("use_time_bucket", 'le="5"')]).toEqual([0, 1])
    })
  )

  it.scoped("gauges match reality after heavy churn, add up over one name, and go with the last pool", () =>
    Effect.gen(function* () {
      const scrape = yield* scraper("churn")
      const scope = yield* Scope.make()
      const { pool, driver } = yield* Scope.extend(fakePool({ name: "churn", maxUses: 3 }), scope)
      yield* Scope.extend(fakePool({ name: "churn", maxSize: 2 }), scope)
      const endings = [
        (c) => c.query,
        (c) => c.kill,
        () => Effect.fail("no"),
        () => Effect.interrupt,
        () => pool.invalidateAll
      ]
      yield* Effect.forEach(
        Array(2_000),
        (_, n) => Effect.exit(pool.use((c) => Effect.zipRight(Effect.yieldNow(), endings[n % 5](c)))),
        { concurrency: 50 }
      )
      yield* Effect.all([pool.resize({ maxSize: 6 }), advance("1 second")])
      const holder = yield* hold(pool)
      const levels = Effect.map(scrape, (value) => [
        value("count", '"used"'),
        value("count", '"idle"'),
        value("max"),
        value("pending_requests")
      ])
      expect(yield* driver.counts).toMatchObject({ open: 6 })
      expect(yield* levels).toEqual([1, 5 + 2, 6 + 2, 0])
      yield* Effect.all([Fiber.interrupt(holder.fiber), Scope.close(scope, Exit.void), settle])
      expect(yield* levels).toEqual([NaN, NaN, NaN, NaN])
    })
  )
})
