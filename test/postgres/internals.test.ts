import { describe, expect, it, onTestFinished, vi } from "@effect/vitest"
import { Effect } from "#support/effect"
import { PgPool, Pool } from "effect-connection-pool/pg"
import pg from "pg"
import { ask, useServer } from "../support/live.js"
import { PASSWORD, startPostgres } from "../support/postgres.js"

const server = useServer(startPostgres)

const open = (config) => {
  const pool = new Pool({ connectionString: server.url, max: 1, ...config })
  onTestFinished(() => pool.end())
  return pool
}

it("pg's client and its connection are left as pg made them", async () => {
  const made = []
  class Client extends pg.Client {
    constructor(config) {
      super(config)
      made.push(this)
    }
  }
  const client = await open({ Client }).connect()
  client.on("notice", () => {})
  expect((await client.query({ name: "one", text: "SELECT 1 AS n" })).rows).toEqual([{ n: 1 }])
  client.release()
  const ownMethods = (object) => Object.keys(object).filter((key) => typeof object[key] === "function")
  const plain = new pg.Client()
  expect([ownMethods(made[0]), ownMethods(made[0].connection)]).toEqual([
    ownMethods(plain),
    ownMethods(plain.connection)
  ])
})

it("what a Client sets in its own connect is there for every loan", async () => {
  class Client extends pg.Client {
    connect(callback) {
      super.connect((error) => (error ? callback(error) : this.query("SET app.zone = 'mine'", callback)))
    }
  }
  const pool = open({ Client })
  for (let loan = 0; loan < 2; loan++)
    expect((await pool.query("SHOW app.zone")).rows).toEqual([{ "app.zone": "mine" }])
})

describe("the first query says what is wrong, and at once, with", () => {
  it("a pg that lacks a private part of its client", async () => {
    class Client extends pg.Client {
      constructor(config) {
        super(config)
        this._types = undefined
      }
    }
    await expect(open({ Client }).query("SELECT 1")).rejects.toThrow(
      /^pg 8\.\d+\.\d+ has no Client._types.*Install pg@8$/
    )
  })

  it("a Client that does not pass its stream on", async () => {
    class Client extends pg.Client {
      constructor(config) {
        super({ ...config, stream: undefined })
      }
    }
    await expect(open({ Client }).query("SELECT 1")).rejects.toThrow("pass on the stream")
  })
})

it("a pg that lacks a private part of its pool is named when the pool is made", () => {
  const { newClient } = pg.Pool.prototype
  onTestFinished(() => void Object.assign(pg.Pool.prototype, { newClient }))
  Object.assign(pg.Pool.prototype, { newClient: undefined })
  expect(() => new Pool()).toThrow(/pg 8\.\d+\.\d+ has no Pool.newClient/)
})

it.scopedLive("with no options, PgPool follows the PG variables", () =>
  Effect.gen(function* () {
    const variables = {
      PGHOST: "127.0.0.1",
      PGPORT: server.port,
      PGUSER: "app",
      PGPASSWORD: PASSWORD,
      PGDATABASE: "app",
      PGAPPNAME: "mine"
    }
    for (const [name, value] of Object.entries({
      ...variables,
      PGSSLROOTCERT: server.caFile,
      PGSSLMODE: "verify-full"
    }))
      vi.stubEnv(name, String(value))
    yield* Effect.addFinalizer(() => Effect.sync(() => vi.unstubAllEnvs()))
    const look =
      "SELECT ssl || current_setting('application_name') AS value FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    expect(yield* ask(yield* PgPool.make(), look)).toBe("truemine")
  })
)
