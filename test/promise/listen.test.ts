import { AsyncLocalStorage } from "node:async_hooks"
import { Effect, version } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import { describe, expect, it, vi } from "vitest"
import { runScript } from "../support/scripts.js"
import { silent, until, usePgPools } from "../support/promisePools.js"

describe("pool.listen", () => {
  const { server, open } = usePgPools()
  const notify = (pool, channel, payload) => pool.query("SELECT pg_notify($1, $2)", [channel, payload])
  const listeners = () => server.admin("SELECT pid FROM pg_stat_activity WHERE application_name LIKE '%-listen%'")

  it("hears from the moment that it resolves until its end, on one connection outside the pool", async () => {
    const [pool, storage, heard] = [open({ max: 1 }), new AsyncLocalStorage(), []]
    const hear = (payload) => heard.push([payload, storage.getStore()])
    const first = await storage.run("first", () => pool.listen('Odd "name"', hear))
    {
      await using second = await pool.listen("other", hear)
      expect(second).not.toBe(first)
      await notify(pool, 'Odd "name"', "1")
      await until(() => expect(heard).toEqual([["1", "first"]]))
      expect([(await listeners()).length, pool.totalCount]).toEqual([1, 1])
      await first.end()
      await notify(pool, 'Odd "name"', "2")
      await notify(pool, "other", "3")
      await until(() => expect(heard.map(([payload]) => payload)).toEqual(["1", "3"]))
    }
    await until(async () => expect(await listeners()).toEqual([]))
  })

  it("reconnects after a restart, and reports the gap to onGap or else to the log", async () => {
    const [warn, onGap, heard] = [vi.fn(), vi.fn(), []]
    const pool = open({ logger: { ...silent, warn } })
    await pool.listen("a", (payload) => heard.push(payload), { onGap })
    await pool.listen("b", () => {})
    await server.stop()
    await server.start()
    await until(() => expect(warn).toHaveBeenCalledWith(expect.stringMatching(/"b" again.*onGap/)))
    await notify(pool, "a", "after")
    await until(() => expect([heard, onGap.mock.calls.length]).toEqual([["after"], 1]))
  })

  it("goes on after its function has thrown, and ends with its signal or its pool", async () => {
    const [warn, controller] = [vi.fn(), new AbortController()]
    const pool = open({ logger: { ...silent, warn } })
    await pool.withSignal(controller.signal).listen("a", () => Promise.reject(new Error("broken")))
    for (const payload of ["1", "2"]) await notify(pool, "a", payload)
    await until(() => expect(warn.mock.calls.flat()).toEqual(Array(2).fill(expect.stringContaining("threw: broken"))))
    controller.abort()
    await until(async () => expect(await listeners()).toEqual([]))
    await pool.listen("a", () => {})
    await pool.end()
    await until(async () => expect(await listeners()).toEqual([]))
    await expect(pool.listen("a", () => {})).rejects.toThrow("after calling end")
  })

  it("rejects with the cause if it cannot begin", async () => {
    const listen = (pool, channel, options) => pool.listen(channel, () => {}, options)
    await expect(listen(open(), "x".repeat(64))).rejects.toThrow("63 bytes")
    await expect(listen(open(), "")).rejects.toThrow("zero-length")
    await expect(listen(open(), "a", { ongap() {} })).rejects.toThrow("an object with onGap")
    await expect(listen(open({ credentials: () => ({ password: "no" }) }), "a")).rejects.toMatchObject({
      code: "28P01"
    })
  })

  it("lets the process exit once an Effect program has closed the pool that it shared", async () => {
    const script = `import { Effect } from "effect"
      import { PgPool, Pool } from "effect-connection-pool/pg"
      const listen = (pool) => Effect.promise(() => Pool.from(pool).listen("a", () => {}))
      await Effect.runPromise(Effect.scoped(Effect.flatMap(PgPool.make({ url: process.env.URL }), listen)))
      console.log("closed")`
    expect((await runScript(script, version, { URL: server.url })).stdout).toBe("closed\n")
  })

  it("works on Pool.from", async () => {
    const hearOne = async (pool) => {
      const heard = []
      await pool.listen("a", (payload) => heard.push(payload))
      await notify(pool, "a", "1")
      await until(() => expect(heard).toEqual(["1"]))
      await pool.end()
    }
    const program = Effect.flatMap(PgPool.make({ url: server.url }), (it) =>
      Effect.promise(() => hearOne(Pool.from(it)))
    )
    await Effect.runPromise(Effect.scoped(program))
    await until(async () => expect(await listeners()).toEqual([]))
  })
})
