import { describe, expect, it, onTestFinished } from "@effect/vitest"
import { sql as drizzleSql } from "drizzle-orm"
import { drizzle } from "drizzle-orm/node-postgres"
import { Effect } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import knex from "knex"
import { Kysely, PostgresDialect, sql } from "kysely"
import pg from "pg"
import Cursor from "pg-cursor"
import { useServer } from "../support/live.js"
import { startPostgres } from "../support/postgres.js"
import { silent, value } from "../support/promisePools.js"

const server = useServer(
  startPostgres,
  `SET ROLE app;
  CREATE VIEW me AS SELECT coalesce(current_setting('app.tenant', true), '') AS value;
  CREATE FUNCTION current_tenant() RETURNS text IMMUTABLE LANGUAGE plpgsql
    AS $$ BEGIN RETURN current_setting('app.tenant'); END $$;
  CREATE TABLE orders AS SELECT n::text AS value FROM generate_series(0, 9) n;
  ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
  CREATE POLICY own ON orders USING (value = current_tenant());
  CREATE FUNCTION remembered() RETURNS text LANGUAGE plpgsql AS $$ DECLARE it text; BEGIN
    IF current_setting('app.tenant') = 'warm-up' THEN RETURN 'warm-up'; END IF;
    IF NOT EXISTS (SELECT FROM pg_prepared_statements WHERE name = 'memo') THEN
      EXECUTE format('PREPARE memo AS SELECT %L', current_setting('app.tenant'));
    END IF;
    EXECUTE 'EXECUTE memo' INTO it; RETURN it; END $$;
  CREATE VIEW memo AS SELECT remembered() AS value;
  CREATE VIEW turncoat AS SELECT set_config('app.tenant', 'other', false);
  CREATE TABLE notes (tenant text DEFAULT current_setting('app.tenant'))`
)
const ME = "SELECT value FROM me"
const tenant = (id) => ({ "app.tenant": id })
const ids = (length) => Array.from({ length }, (_, n) => n)
const pause = (millis) => new Promise((resolve) => setTimeout(resolve, millis))
const open = (config) => {
  const pool = new Pool({ connectionString: server.url, max: 2, logger: silent, ...config })
  onTestFinished(() => pool.ending || pool.end())
  return pool
}
const onClient = async (pool, f) => {
  const client = await pool.connect()
  return Promise.resolve(f(client)).finally(() => client.release())
}

const kysely = (pool) => new Kysely({ dialect: new PostgresDialect({ pool }) })
const first = async (result) => (await result).rows[0].value
const ways = {
  query: (pool) => value(pool, ME),
  "a callback": (pool) => new Promise((resolve) => pool.query(ME, (_, { rows }) => resolve(rows[0].value))),
  "a client": (pool) => onClient(pool, (client) => value(client, ME)),
  "a cursor": (pool) => onClient(pool, async (client) => (await client.query(new Cursor(ME)).read(2))[0].value),
  Kysely: (pool) => first(sql.raw(ME).execute(kysely(pool))),
  "Kysely's transaction": (pool) =>
    first(
      kysely(pool)
        .transaction()
        .execute((trx) => sql.raw(ME).execute(trx))
    ),
  Drizzle: (pool) => first(drizzle(pool).execute(drizzleSql.raw(ME))),
  "Drizzle's transaction": (pool) => first(drizzle(pool).transaction((tx) => tx.execute(drizzleSql.raw(ME)))),
  Knex: (pool) => first(knex({ client: "pg", connectionPool: pool }).raw(ME)),
  "Knex's transaction": (pool) => first(knex({ client: "pg", connectionPool: pool }).transaction((trx) => trx.raw(ME)))
}

describe("pool.withSettings gives a view", () => {
  it.each(Object.keys(ways))("that has its settings, while the pool has none: %s", async (name) => {
    const pool = open()
    const request = async (n) => [await ways[name](pool.withSettings(tenant(n))), await ways[name](pool)]
    expect(await Promise.all(ids(20).map(request))).toEqual(ids(20).map((n) => [String(n), ""]))
  })

  it("whoever runs the call, as in a queue that all requests share", async () => {
    const pool = open({ max: 10 })
    const jobs = []
    const queued = (job) => new Promise((resolve) => jobs.push(() => resolve(job())))
    const request = (n) => {
      const view = pool.withSettings(tenant(n))
      return n % 2 ? queued(() => value(view, ME)) : onClient(view, (client) => queued(() => value(client, ME)))
    }
    const answers = Promise.all(ids(10).map(request))
    await expect.poll(() => jobs.length).toBe(10)
    const runAll = Effect.sync(() => jobs.forEach((job) => job()))
    Effect.runSync(PgPool.withSettings(runAll, tenant("the queue's")))
    expect(await answers).toEqual(ids(10).map(String))
  })

  it("that stores a write without parameters", async () => {
    const view = open().withSettings(tenant("writer"))
    await view.query("INSERT INTO notes DEFAULT VALUES")
    await onClient(view, (client) => client.query("INSERT INTO notes DEFAULT VALUES"))
    await view.query("INSERT INTO notes DEFAULT VALUES; SELECT 1")
    expect(await server.admin("TABLE notes")).toEqual(Array(3).fill({ tenant: "writer" }))
  })

  it("whose reads are planned for it alone, even if a policy's function is marked IMMUTABLE", async () => {
    const pool = open()
    const caller = async (n) => {
      const seen = new Set()
      for (let round = 0; round < 20; round++) seen.add(await value(pool.withSettings(tenant(n % 10)), "TABLE orders"))
      return [...seen]
    }
    expect(await Promise.all(ids(50).map(caller))).toEqual(ids(50).map((n) => [String(n % 10)]))
  })

  it("and so are those of a named statement", async () => {
    const pool = open({ max: 1 })
    const named = (text) => ({ name: text, text })
    for (const n of ids(10)) {
      expect(await value(pool.withSettings(tenant(n)), named("TABLE orders"))).toBe(String(n))
      expect([await value(pool.withSettings(tenant(n)), named(ME)), await value(pool, named(ME))]).toEqual([
        String(n),
        ""
      ])
    }
  })

  it("whose settings no routine behind a view passes on, or changes for later statements", async () => {
    const pool = open({ max: 1 })
    const read = (id) => value(pool.withSettings(tenant(id)), "TABLE memo")
    for (let round = 0; round < 4; round++) await read("warm-up")
    expect(await Promise.all(ids(10).map(read))).toEqual(ids(10).map(String))
    const after = await onClient(pool.withSettings(tenant(1)), async (client) => {
      for (const text of ["BEGIN", "TABLE turncoat"]) await client.query(text)
      return value(client, ME).finally(() => client.query("COMMIT"))
    })
    expect(after).toBe("1")
  })

  it("that chains, fails closed, and is a Pool", async () => {
    const pool = open()
    const view = pool.withSettings({ ...tenant(1), "app.other": "kept" }).withSettings(tenant(2))
    expect(await value(view, "SELECT value || current_setting('app.other') AS value FROM me")).toBe("2kept")
    await expect(pool.withSettings(tenant(undefined)).query(ME)).rejects.toThrow("is undefined")
    expect([view instanceof Pool, view instanceof pg.Pool, view.totalCount, view.options.max]).toEqual([
      true,
      true,
      1,
      2
    ])
    expect(await view.stats()).toMatchObject({ opened: 1 })
  })

  it("that keeps its settings when the pool's methods have been wrapped", async () => {
    const pool = open()
    for (const name of ["query", "connect", "end"]) pool[name] = pool[name].bind(pool)
    const view = pool.withSettings(tenant(1))
    expect([await value(view, ME), await ways["a client"](view)]).toEqual(["1", "1"])
    await view.end()
    expect(await value(pool, ME)).toBe("")
  })

  it("whose end takes its own listeners away, and leaves the pool open", async () => {
    const pool = open()
    const [view, other] = [1, 2].map((id) => pool.withSettings(tenant(id)))
    let acquired = 0
    view.on("acquire", () => acquired++)
    await kysely(view).destroy()
    await value(view, ME)
    await view.end()
    await expect(view.query(ME)).rejects.toThrow("after calling end")
    expect([await value(other, ME), acquired, view.ended, pool.ending]).toEqual(["2", 1, true, false])
    await pool.end()
    await expect(other.query(ME)).rejects.toThrow("after calling end")
    await other.end()
  })

  it("and names the upgrade when it is given a function", () => {
    expect(() => open().withSettings(tenant(1), () => {})).toThrow("drizzle(pool.withSettings(settings))")
  })
})

describe("a method that a Client adds", () => {
  class Client extends pg.Client {
    arrow = (text) => value(this, text)
    async twice(text) {
      return [await value(this, text), await value(this, text)]
    }
    run(text) {
      return this.query(text)
    }
  }

  it("runs its queries with its caller's settings", async () => {
    const pool = open({ Client, max: 2 })
    const read = (n) => onClient(pool.withSettings(tenant(n)), (client) => client.twice(ME))
    expect(await Promise.all(ids(10).map(read))).toEqual(ids(10).map((n) => [String(n), String(n)]))
  })

  it("and in their order among the caller's own", async () => {
    const texts = ["SELECT 1", "BEGIN", "SET LOCAL app.stage = 'inside'", "SHOW app.stage", "ROLLBACK"]
    const send = (client) => Promise.all(texts.map((text, n) => (n === 3 ? client.run(text) : client.query(text))))
    expect((await onClient(open({ Client }), send))[3].rows).toEqual([{ "app.stage": "inside" }])
  })

  it("is refused if it goes round a query method of the subclass's own", async () => {
    class Overriding extends Client {
      query(...args) {
        return super.query(...args)
      }
      async direct(text) {
        return super.query(text)
      }
    }
    const client = await open({ Client: Overriding }).connect()
    const running = client.query("SELECT pg_sleep(0.05)")
    await expect(client.direct(ME)).rejects.toThrow("cannot tell whose it is")
    expect(() => client.arrow(ME)).toThrow("cannot tell whose it is")
    expect([(await running).rowCount, await client.twice(ME)]).toEqual([1, ["", ""]])
    client.release()
    await expect(client.twice(ME)).rejects.toThrow("gone back to the pool")
  })

  it("runs none in the next loan, even while that has a statement running", async () => {
    const pool = open({ Client, max: 1 })
    const first = await pool.connect()
    const { arrow } = first
    const late = expect(first.twice(ME)).rejects.toThrow("gone back to the pool")
    first.release()
    await onClient(pool.withSettings(tenant(2)), async (client) => {
      const running = client.query("SELECT pg_sleep(0.05)")
      expect(() => arrow(ME)).toThrow("gone back to the pool")
      await expect(client.arrow(ME)).rejects.toThrow("cannot tell whose it is")
      await running
      expect(await value(client, ME)).toBe("2")
    })
    await late
  })
})

describe("with a Client whose query method", () => {
  const subclasses = {
    waits: class extends pg.Client {
      async query(...args) {
        await pause(Math.random() * 3)
        return super.query(...args)
      }
    },
    "sends a statement of its own first": class extends pg.Client {
      async query(...args) {
        const seen = await super.query(ME)
        return super.query(`${args[0]} WHERE value = '${seen.rows[0].value}'`, ...args.slice(1))
      }
    }
  }

  it.each(Object.keys(subclasses))("%s, every read has its settings", async (name) => {
    const pool = open({ Client: subclasses[name] })
    const read = (n) => ways[n % 3 ? "query" : "a client"](n % 7 ? pool.withSettings(tenant(n)) : pool)
    expect(await Promise.all(ids(150).map(read))).toEqual(ids(150).map((n) => (n % 7 ? String(n) : "")))
  })

  it("answers from a cache, the connection comes back", async () => {
    class Client extends pg.Client {
      query(text, ...rest) {
        return text === "cached" ? Promise.resolve({ rows: [{ value: "hit" }] }) : super.query(text, ...rest)
      }
    }
    const pool = open({ Client, max: 1 })
    expect([await onClient(pool, (client) => value(client, "cached")), await value(pool, ME)]).toEqual(["hit", ""])
  })

  it("sends more after it has answered, that is refused", async () => {
    let late
    class Client extends pg.Client {
      query(...args) {
        late = pause(100).then(() => super.query("INSERT INTO notes VALUES ('late')"))
        return super.query(...args)
      }
    }
    await value(open({ Client }).withSettings(tenant(1)), ME)
    await expect(late).rejects.toThrow("cannot tell whose it is")
  })
})
