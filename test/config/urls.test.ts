import { afterEach, beforeEach, describe, expect, it, vi } from "vitest"
import { planMysql } from "../../src/mysql2/options.js"
import { planPg } from "../../src/pg/options.js"

const summary = ({ target, config, urlPassword }) => ({
  ...config,
  hosts: target.endpoints.map(({ host, port }) => `${host} ${port}`).join(),
  role: target.role,
  password: urlPassword
})

beforeEach(() => {
  for (const name of Object.keys(process.env)) if (name.startsWith("PG")) vi.stubEnv(name, undefined)
})
afterEach(() => vi.unstubAllEnvs())

describe("PostgreSQL URLs", () => {
  it.each([
    [
      "postgres://u:p@db.example/app",
      { hosts: "db.example 5432", user: "u", password: "p", database: "app", ssl: false, role: "any" }
    ],
    [
      " postgresql://u.ref:p%40%2F@db.example:6543/app?pgbouncer=true&schema=public\r\n",
      { user: "u.ref", password: "p@/" }
    ],
    ["postgres://u@corp:p@ss 100%@db.example/my%20db", { user: "u@corp", password: "p@ss 100%", database: "my db" }],
    [
      "postgres://u@db.example/d?sslmode=require&channel_binding=require&options=endpoint%3Dep-1",
      { ssl: {}, enableChannelBinding: true, options: "endpoint=ep-1" }
    ],
    ["postgres://db.example/d?sslmode=verify-full&sslrootcert=system", { ssl: {} }],
    ["postgres://db.example/d?uselibpqcompat=true&sslmode=require", { ssl: { rejectUnauthorized: false } }],
    ["jdbc:postgresql://db.example/d?user=a@b&password=p&ssl=true", { user: "a@b", password: "p", ssl: {} }],
    ["postgres://a.example:1,[::1]:2,c.example/d", { hosts: "a.example 1,::1 2,c.example 5432", role: "read-write" }],
    [
      "postgres:///d?host=a.example,b.example&port=1,2&target_session_attrs=any",
      { hosts: "a.example 1,b.example 2", role: "any" }
    ],
    ["postgres://u:p@/d?host=/cloudsql/project:region:db", { hosts: "/cloudsql/project:region:db 5432" }]
  ])("%s", (url, expected) => expect(summary(planPg({ url }))).toMatchObject(expected))

  it.each([
    "",
    "db.example/app",
    '"postgres://u:hunter2@db.example/app"',
    "mysql://u:hunter2@db.example/app",
    "postgres://u:hunter2#x@db.example/app",
    "postgres://u:12/hunter2@db.example/app",
    "postgres://u:12?hunter2@db.example/app",
    "postgres://u:12?a=hunter2@db.example/app",
    "postgres://u:hunter2@db.example:port/app"
  ])("refuses %s without repeating it", (url) => {
    expect(() => planPg({ url })).toThrow(/^Option url is not of the form(?!.*hunter2)/)
  })

  it("names a bad parameter", () => {
    expect(() => planPg({ url: "postgres://db.example/d?sslmode=on" })).toThrow(/sslmode.*verify-full/)
    expect(() => planPg({ url: "postgres://db.example/d?sslrootcert=missing.pem" })).toThrow(/sslrootcert.*missing.pem/)
  })

  it("does not turn TLS on for a certificate in the environment alone", () => {
    vi.stubEnv("PGSSLROOTCERT", "missing.pem")
    expect(planPg({}).config.ssl).toBe(false)
  })

  it("takes the URL first, then the fields, then the PG variables", () => {
    for (const [name, value] of Object.entries({ PGHOST: "a.example,b.example", PGPORT: "1", PGSSLMODE: "no-verify" }))
      vi.stubEnv(name, value)
    expect(summary(planPg({}))).toMatchObject({ hosts: "a.example 1,b.example 1", ssl: { rejectUnauthorized: false } })
    expect(summary(planPg({ host: "c.example", ssl: false }))).toMatchObject({ hosts: "c.example 1", ssl: false })
    expect(summary(planPg({ url: "postgres://d.example:2", host: "c.example", user: "u" }))).toMatchObject({
      hosts: "d.example 2",
      user: "u"
    })
  })
})

describe("MySQL URLs", () => {
  it.each([
    ["mysql://u:p@db.example/app", { hosts: "db.example 3306", user: "u", password: "p", database: "app", ssl: false }],
    ["mysql://db.example:25060/app?ssl-mode=REQUIRED", { hosts: "db.example 25060", ssl: { verifyIdentity: false } }],
    ["mariadb://db.example/app?sslaccept=strict", { ssl: { verifyIdentity: true } }],
    [
      'mysql://db.example/app?ssl={"rejectUnauthorized":true}&timezone=Z',
      { uri: expect.stringMatching(/ssl=%7B.*timezone=Z/) }
    ],
    ["mysql://u@localhost/app?socket=/run/mysqld/mysqld.sock", { hosts: "/run/mysqld/mysqld.sock 3306" }]
  ])("%s", (url, expected) => expect(summary(planMysql({ url }))).toMatchObject(expected))
})
