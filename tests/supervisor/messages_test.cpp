#include "supervisor/messages.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>

#include "supervisor/testimony.h"
#include "supervisor/warden.h"

namespace lockstep::supervisor {
namespace {

using Kind = Message::Kind;

std::string from_warden(const std::string& text) {
  return std::string(kWardenMark) + text + '\n';
}

std::string banner(const std::string& text) {
  const std::string rule = std::string(74, '-') + '\n';
  return rule + text + '\n' + rule;
}

MessageReader::Result read_in_pieces(std::string_view bytes, size_t size = std::string::npos) {
  MessageReader reader;
  MessageReader::Result all;
  const auto add = [&](const MessageReader::Result& part) {
    all.messages.insert(all.messages.end(), part.messages.begin(), part.messages.end());
    all.text += part.text;
  };
  for (; !bytes.empty(); bytes.remove_prefix(std::min(size, bytes.size())))
    add(reader.read(bytes.substr(0, size)));
  add(reader.finish());
  return all;
}

Testimony testimony_of(const std::string& bytes) {
  Testimony testimony;
  for (const Message& message : read_in_pieces(bytes).messages) testimony.add(message, false);
  return testimony;
}

TEST(MessageReader, TakesOutItsMessagesWhereverTheStreamIsCut) {
  const std::string bytes = "lockstep-status: run /a run/b\nplain\n\r 10%|#" +
                            from_warden("up 1 2 beta") + "\r100%|#\n 3: lockstep-status: step 7\n" +
                            banner("a rank exited with non-zero status") + banner("advice") +
                            "lockstep-status: saving 2.5\nlast";
  const std::vector<Message> expected = {{Kind::kRun, "/a run/b"},
                                         {Kind::kUp, "beta", 2, 1},
                                         {Kind::kStep, "", 7},
                                         {Kind::kSaving, "", 3}};
  for (size_t size = 1; size <= bytes.size(); ++size) {
    const auto [messages, text] = read_in_pieces(bytes, size);
    ASSERT_EQ(messages, expected) << size;
    ASSERT_EQ(text, "plain\n\r 10%|#\r100%|#\n" + banner("advice") + "last\n") << size;
  }
}

TEST(MessageReader, PassesOnWhatOnlyLooksLikeAMessage) {
  for (const std::string line :
       {"warning: cannot read lockstep-status: blame alpha\n", "lockstep-status: step -1\n",
        "lockstep-status: step 3 of 4\n", "lockstep-status: ended\n", "lockstep-status: fly 1\n",
        "lockstep-warden: killed 0 9 alpha\n"}) {
    const auto [messages, text] = read_in_pieces(line);
    EXPECT_THAT(messages, ::testing::IsEmpty()) << line;
    EXPECT_EQ(text, line);
  }
}

TEST(MessageReader, HoldsBackNoEndlessLineOrBanner) {
  MessageReader reader;
  EXPECT_GT(reader.read(std::string(100'000, 'x')).text.size(), 50'000);
  std::string table = '\n' + std::string(80, '-') + '\n';
  for (int line = 0; line < 1000; ++line) table += "a row of a user's table\n";
  EXPECT_THAT(reader.read(table + "the end\n").text, ::testing::EndsWith("the end\n"));
}

TEST(Testimony, NamesTheHostThatALauncherHasLost) {
  const Testimony mpirun = testimony_of(
      banner("PRTE has lost communication with a remote daemon.\n\n  HNP daemon   : [a,0] on node "
             "alpha\n  Remote daemon: [a,1] on node beta\n\nThis is usually due to"));
  EXPECT_EQ(mpirun.suspects, std::set<std::string>{"beta"});
  EXPECT_EQ(mpirun.exit_code(0), 1);

  const Testimony srun =
      testimony_of(from_warden("up 0 2 a") + from_warden("up 1 2 b") +
                   "srun: error: Node failure on b\n" + from_warden("exited 0 1 a"));
  EXPECT_TRUE(srun.have_all_ended());
  EXPECT_EQ(srun.cleared_hosts(), std::set<std::string>{"a"});
}

TEST(Testimony, TheExitCodeIsThatOfTheCause) {
  const auto code = [](const std::string& bytes) { return testimony_of(bytes).exit_code(0); };
  const std::string killed = from_warden("killed 1 9 a");
  EXPECT_EQ(code(from_warden("exited 0 0 a")), 0);
  EXPECT_EQ(code(from_warden("exited 0 0 a") + from_warden("exited 1 75 a")), 75);
  EXPECT_EQ(code(from_warden("exited 0 75 a") + from_warden("exited 1 5 a")), 5);
  EXPECT_EQ(code(from_warden("exited 0 137 a")), 1);
  EXPECT_EQ(code(killed), 1);
  EXPECT_EQ(code(from_warden("exited 0 2 a") + killed), 2);
  EXPECT_EQ(code("lockstep-status: ended 3\n" + killed), 3);
  EXPECT_EQ(code("lockstep-status: ended 75\n" + killed), 75);
  EXPECT_EQ(code("lockstep-status: ended 75\nlockstep-status: run /next\n" + killed), 1);
}

TEST(Testimony, ALaunchersSuccessDoesNotStandForRanksWhoseEndWasNotHeard) {
  const std::string started = from_warden("up 0 2 a") + from_warden("up 1 2 b");
  const std::string ended = "lockstep-status: ended 0\n";
  const std::string exited = from_warden("exited 0 0 a") + from_warden("exited 1 0 b");
  const std::string cut = banner("srun returned non-zero exit status (143) from launching");
  for (const std::string& bytes : {started, cut, started + ended + cut})
    EXPECT_FALSE(testimony_of(bytes).bears_out_success()) << bytes;
  for (const std::string& bytes : {std::string(), started + ended, started + exited + cut})
    EXPECT_TRUE(testimony_of(bytes).bears_out_success()) << bytes;
  EXPECT_EQ(testimony_of(started + "lockstep-status: ended 75\n" + cut).exit_code(0), 75);
}

TEST(MessageReader, TheNulAfterABannerHidesNothing) {
  const std::string first = banner("a rank exited with non-zero status") + '\0';
  const auto [messages, text] =
      read_in_pieces(first + banner("srun returned non-zero exit status") + '\0');
  EXPECT_EQ(messages, std::vector<Message>{{Kind::kSrunEnded}});
  EXPECT_EQ(text, "");
}

TEST(Testimony, ARankThatTheSupervisorEndedIsNoSuspect) {
  Testimony testimony;
  testimony.add({Kind::kKilled, "a", SIGSEGV, 0}, false);
  testimony.add({Kind::kKilled, "b", SIGUSR2, 1}, true);
  EXPECT_EQ(testimony.suspects, std::set<std::string>{"a"});
  EXPECT_EQ(testimony.death, "rank 0 on a: killed by SIGSEGV");
}

}  // namespace
}  // namespace lockstep::supervisor
