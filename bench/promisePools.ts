// The Promise pools and those that they replace, as Promise code uses them.
import { eq } from "drizzle-orm"
import { int, mysqlTable, text as mysqlText } from "drizzle-orm/mysql-core"
import { drizzle as drizzleOnMysql } from "drizzle-orm/mysql2"
import { drizzle } from "drizzle-orm/node-postgres"
import { integer, pgTable, text } from "drizzle-orm/pg-core"
import { Effect } from "effect"
import { createPool } from "effect-connection-pool/mysql2"
import { Pool } from "effect-connection-pool/pg"
import { type Dialect, Kysely, MysqlDialect, PostgresDialect } from "kysely"
import mysql from "mysql2"
import pg from "pg"
import postgres from "postgres"
import { anyId, type Contender, MYSQL_READ, READ, SIZE, type Through } from "./Work.js"

type Calls = Partial<Record<Through, () => Promise<unknown>>>

interface Queryable {
  query(text: string, values?: Array<number>): Promise<unknown>
}

const plainCalls = (
  pool: Queryable & { transaction?(work: (client: Queryable) => Promise<unknown>): Promise<unknown> },
  borrow: () => Promise<Queryable & { release(): void }>,
  read: string,
  dialect: Dialect
): Calls => {
  const db = new Kysely<{ users: { id: number; name: string } }>({ dialect })
  const twoReads = async (client: Queryable) => [
    await client.query(read, [anyId()]),
    await client.query(read, [anyId()])
  ]
  const byHand = async () => {
    const client = await borrow()
    try {
      await client.query("BEGIN")
      await twoReads(client)
      await client.query("COMMIT")
    } finally {
      client.release()
    }
  }
  return {
    transaction: () => pool.transaction?.(twoReads) ?? byHand(),
    query: () => pool.query(read, [anyId()]),
    borrow: async () => {
      const client = await borrow()
      try {
        return await client.query(read, [anyId()])
      } finally {
        client.release()
      }
    },
    Kysely: () => db.selectFrom("users").select(["id", "name"]).where("id", "=", anyId()).execute()
  }
}

const onPostgres = (pool: pg.Pool): Calls => {
  const [db, users] = [drizzle(pool), pgTable("users", { id: integer(), name: text() })]
  const read = (on: pg.Pool) => on.query(READ, [anyId()])
  const ours = pool instanceof Pool ? pool : undefined
  return {
    readOnly: () => read(ours?.readOnly() ?? pool),
    withFiber: () => Effect.runPromise<unknown, unknown>(ours?.withFiber(read) ?? Effect.tryPromise(() => read(pool))),
    ...plainCalls(pool, () => pool.connect(), READ, new PostgresDialect({ pool })),
    Drizzle: async () => await db.select().from(users).where(eq(users.id, anyId()))
  }
}

const onMysql = (pool: mysql.Pool): Calls => {
  const promised = pool.promise()
  const [db, users] = [drizzleOnMysql(pool), mysqlTable("users", { id: int(), name: mysqlText() })]
  return {
    ...plainCalls(promised, () => promised.getConnection(), MYSQL_READ, new MysqlDialect({ pool })),
    execute: () => promised.execute(MYSQL_READ, [anyId()]),
    Drizzle: async () => await db.select().from(users).where(eq(users.id, anyId()))
  }
}

const contender =
  (open: (url: string) => Calls): Contender =>
  ({ url, through }) =>
    Effect.sync(() => ({ call: open(url!)[through!]! }))

export const contenders: Record<string, Contender> = {
  Pool: contender((connectionString) => onPostgres(new Pool({ connectionString, max: SIZE }))),
  "pg.Pool": contender((connectionString) => onPostgres(new pg.Pool({ connectionString, max: SIZE }))),
  "postgres.js": contender((url) => {
    const sql = postgres(url, { max: SIZE })
    return { query: () => sql`SELECT id, name FROM users WHERE id = ${anyId()}` }
  }),
  createPool: contender((uri) => onMysql(createPool({ uri, connectionLimit: SIZE }))),
  "mysql2's pool": contender((uri) => onMysql(mysql.createPool({ uri, connectionLimit: SIZE })))
}
