// Who logs in, and at which address.
import dns from "node:dns"
import { once } from "node:events"
import { connect, createServer } from "node:net"
import { describe, expect, it, onTestFinished, vi } from "@effect/vitest"
import { Effect, Redacted } from "#support/effect"
import { createPool } from "effect-connection-pool/mysql2"
import { createBudget, Pool } from "effect-connection-pool/pg"
import { mariadb, postgres } from "../support/databases.js"
import { useServer } from "../support/live.js"
import { silent, until } from "../support/promisePools.js"

const kinds = [
  {
    ...postgres,
    users: "CREATE USER one PASSWORD 'first'; CREATE USER two PASSWORD 'second'",
    whoAmI: "SELECT current_user AS value",
    make: (options) => new Pool(options),
    assign: (pool, login) => Object.assign(pool.options, login),
    rows: ({ rows }) => rows
  },
  {
    ...mariadb,
    users: "CREATE USER one IDENTIFIED BY 'first', two IDENTIFIED BY 'second'; GRANT SELECT ON app.* TO one, two",
    whoAmI: "SELECT SUBSTRING_INDEX(CURRENT_USER(), '@', 1) AS value",
    options: { allowPublicKeyRetrieval: true },
    make: (options) => createPool(options).promise(),
    assign: (pool, login) => Object.assign(pool.pool.config.connectionConfig, login),
    rows: ([rows]) => rows
  }
]
const [ONE, TWO] = [
  { user: "one", password: "first" },
  { user: "two", password: "second" }
]

/** Makes `db.test` a name for these loopback addresses. */
const resolveTo = (...addresses) => {
  const { lookup } = dns
  const all = addresses.map((address) => ({ address, family: address.includes(":") ? 6 : 4 }))
  const spy = vi.spyOn(dns, "lookup").mockImplementation((host, options, done) => {
    if (host !== "db.test") return lookup(host, options, done)
    process.nextTick(() => (options.all ? done(null, all) : done(null, all[0].address, all[0].family)))
  })
  onTestFinished(() => spy.mockRestore())
}

/** Listens on one port of 127.0.0.2 and up. Each address leads to a port of 127.0.0.1, or has a handler of its own. */
const listenOnEach = async (...targets) => {
  const [counts, sockets] = [targets.map(() => 0), []]
  let port = 0
  for (const [index, target] of targets.entries()) {
    const listener = createServer((client) => {
      counts[index]++
      sockets.push(client.on("error", () => {}))
      if (typeof target === "function") return target(client)
      const upstream = connect(target, "127.0.0.1").on("error", () => {})
      sockets.push(client.pipe(upstream))
      upstream.pipe(client)
    })
    await once(listener.listen(port, `127.0.0.${index + 2}`), "listening")
    port = listener.address().port
    onTestFinished(() => (listener.close(), sockets.forEach((socket) => socket.destroy())))
  }
  resolveTo(...targets.map((_, index) => `127.0.0.${index + 2}`))
  return { port, counts }
}

describe.each(kinds)("on $name", (db) => {
  const server = useServer(db.start, db.users)
  const open = (options) => {
    const pool = db.make({ ...db.options, logger: silent, maxSize: 1, ...options })
    onTestFinished(() => pool.end())
    return pool
  }
  const ask = async (pool, text) => db.rows(await pool.query(text))[0].value

  /** On Oracle's MySQL a SLEEP that is stopped gives no error. One that is not stopped costs its connection. */
  const sleepUntilStopped = (pool) => pool.query(db.sleep(300)).catch(() => {})

  describe("credentials", () => {
    it("may be an Effect, or a function that gives a value, a promise or an Effect", async () => {
      const secret = { user: "one", password: Redacted.make("first") }
      const seen = vi.fn(() => secret)
      for (const credentials of [Effect.succeed(secret), seen, async () => secret, () => Effect.succeed(secret)]) {
        const query = Effect.flatMap(db.Pool.make({ ...db.options, url: server.url, maxSize: 1, credentials }), (it) =>
          it.query(db.whoAmI)
        )
        expect((await Effect.runPromise(Effect.scoped(query))).rows).toEqual([{ value: "one" }])
        expect(await ask(open({ url: server.url, credentials }), db.whoAmI)).toBe("one")
      }
      expect(seen).toHaveBeenCalledWith({ host: "127.0.0.1", port: server.port })
    })

    it("rotates the user, and still stops the statements of the earlier one", async () => {
      let login = ONE
      const warn = vi.fn()
      const pool = open({ url: server.url, credentials: () => login, queryTimeout: 300, logger: { ...silent, warn } })
      const session = await ask(pool, db.sessionId)
      login = TWO
      await sleepUntilStopped(pool)
      expect([await ask(pool, db.sessionId), warn.mock.calls]).toEqual([session, []])
      await pool.invalidateAll()
      expect(await ask(pool, db.whoAmI)).toBe("two")
    })

    it("does not keep a cancel waiting for a slow store", async () => {
      const credentials = vi.fn(() => new Promise(() => {})).mockReturnValueOnce(ONE)
      const pool = open({ url: server.url, credentials, queryTimeout: 300 })
      const session = await ask(pool, db.sessionId)
      await sleepUntilStopped(pool)
      expect(await ask(pool, db.sessionId)).toBe(session)
    })

    it("follows a user and password that are assigned, and a password function", async () => {
      const where = { host: "127.0.0.1", port: server.port, database: "app" }
      const pool = open({ ...where, ...ONE })
      expect(await ask(pool, db.whoAmI)).toBe("one")
      db.assign(pool, TWO)
      await pool.invalidateAll()
      expect(await ask(pool, db.whoAmI)).toBe("two")
      expect(await ask(open({ ...where, user: "one", password: async () => "first" }), db.whoAmI)).toBe("one")
    })

    it("serves a caller as soon as a rotation is complete, and sends a refused login only once", async () => {
      const { port, counts } = await listenOnEach(server.port)
      const credentials = vi.fn(() => ONE)
      const pool = open({ host: "db.test", port, database: "app", credentials, waitTimeout: 20_000 })
      await ask(pool, db.whoAmI)
      // The store has the new user, and not yet its password.
      credentials.mockReturnValue({ user: "two", password: "not yet" })
      await pool.invalidateAll()
      const [logins, fetches] = [counts[0], credentials.mock.calls.length]
      const waiting = ask(pool, db.whoAmI)
      await until(() => expect(credentials.mock.calls.length).toBeGreaterThan(fetches + 2))
      expect(counts[0]).toBe(logins + 1)
      credentials.mockReturnValue(TWO)
      expect(await waiting).toBe("two")
    })

    it("may be slow, though another pool wants the same budget", async () => {
      const budget = createBudget({ maxSize: db.Pool === postgres.Pool ? 1 : 2 })
      const limits = { url: server.url, budget, maxSize: 2, connectTimeout: 20_000, waitTimeout: 20_000 }
      const events = []
      const credentials = async () => {
        events.push("asked")
        await new Promise((resolve) => setTimeout(resolve, 1_500))
        events.push("answered")
        return ONE
      }
      const slow = ask(open({ ...limits, credentials }), db.whoAmI)
      await until(() => expect(events).toContain("asked"))
      await ask(open(limits), "SELECT 1 AS value").then(() => events.push("the other was served"))
      expect([await slow, events.slice(0, 2)]).toEqual(["one", ["asked", "answered"]])
    })

    it("names what is wrong with it, and shows no secret", async () => {
      const messageOf = (credentials) => ask(open({ url: server.url, credentials }), "SELECT 1").catch(String)
      expect(await messageOf(() => Promise.reject(new Error("vault is sealed")))).toMatch(
        /credentials.*vault is sealed/
      )
      expect(await messageOf(() => ({ username: "one", password: "first" }))).toMatch(/username. Call that user$/)
      for (const given of ["first", undefined, { password: 5 }])
        expect(await messageOf(() => given)).toMatch(/whose user and password are strings$/)
      for (const limits of [
        { connectTimeout: 200, waitTimeout: 20_000 },
        { connectTimeout: 60_000, waitTimeout: 1_000 }
      ]) {
        const hung = open({ url: server.url, credentials: () => new Promise(() => {}), ...limits })
        expect(await ask(hung, "SELECT 1").catch(String)).toMatch(/option credentials(, which has yet| got no answer)/)
      }
      expect(() => db.make({ credentials: ONE })).toThrow("Option credentials is not a function")
    })
  })

  describe("a name with several addresses", () => {
    const urlAt = (port, query = "") => {
      const url = new URL(server.urlAt(port).replace("127.0.0.1", "db.test"))
      for (const [name, value] of new URLSearchParams(query)) url.searchParams.set(name, value)
      return url.href
    }
    const reconnect = async (pool, times) => {
      for (let count = 0; count < times; count++) await Promise.all([pool.invalidateAll(), ask(pool, db.whoAmI)])
    }

    it("passes over one that is silent or hangs up, and keeps to the one that works", async () => {
      const { port, counts } = await listenOnEach(
        () => {},
        (socket) => socket.end(),
        server.port
      )
      await reconnect(open({ url: urlAt(port) }), 3)
      expect(counts.slice(0, 2)).toEqual([1, 1])
    })

    it("load_balance_hosts=random spreads the connections", async () => {
      const { port, counts } = await listenOnEach(server.port, server.port)
      const pool = open({ url: urlAt(port, "load_balance_hosts=random") })
      await until(async () => (await reconnect(pool, 1), expect(Math.min(...counts)).toBeGreaterThan(3)))
      expect(() => db.make({ url: urlAt(port, "load_balance_hosts=yes") })).toThrow("one of: disable, random")
    })

    it("prefers a writable server, and takes a read-only one when there is no other", async () => {
      const other = await db.start()
      onTestFinished(() => other.remove())
      for (const text of db.readOnly(true)) await other.admin(text)
      const portOf = async (...targets) => {
        const { port } = await listenOnEach(...targets)
        const text = db.Pool === postgres.Pool ? "SELECT inet_server_port() AS value" : "SELECT @@port AS value"
        return ask(open({ url: urlAt(port) }), text).finally(() => dns.lookup.mockRestore())
      }
      expect(await portOf(other.port, server.port)).toBe(server.port)
      expect(await portOf(other.port, other.port)).toBe(other.port)
      expect(await portOf(other.port, () => {})).toBe(other.port)
    })

    it("fails with each one's cause, and with the server's code", async () => {
      const { port } = await listenOnEach((socket) => socket.end(), server.port)
      const error = await ask(open({ url: urlAt(port), credentials: () => ({ password: "no" }) }), "").catch((it) => it)
      expect(error.message).toMatch(/db.test at 127.0.0.2.*during the login.*127.0.0.3.*password/)
      expect(error.code).toBe(db.codes.wrongPassword)
    })

    it("names the address of a silent server, and survives one of another kind", async () => {
      const { port } = await listenOnEach(() => {})
      await expect(ask(open({ url: urlAt(port), waitTimeout: 300 }), "")).rejects.toThrow(`at db.test:${port}`)
      if (db.Pool !== postgres.Pool) return
      dns.lookup.mockRestore()
      // The start of a greeting of MySQL's, which pg takes for BackendKeyData.
      const other = await listenOnEach((socket) => socket.write("K\0\0\0\x05a"))
      await expect(ask(open({ url: urlAt(other.port) }), "")).rejects.toThrow("Check the port")
    })

    it("has a message when one address in each family refuses", async () => {
      resolveTo("::1", "127.0.0.1")
      await expect(ask(open({ url: urlAt(1) }), "")).rejects.toThrow("ECONNREFUSED 127.0.0.1:1")
    })
  })
})
